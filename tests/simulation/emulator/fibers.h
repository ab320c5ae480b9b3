// A fiber is a function with a stack of its own, which can stop anywhere and go on later.
//
//   start(fiber, stack, size, body)   makes `fiber` begin at `body`, which must never return
//   switch_fiber(from, to)            stops here, remembering the place in `from`, and runs `to`
#pragma once
#include <cstddef>

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

struct Fiber {
    void** stack_pointer;
};

// A caller expects only these six registers to survive a call. Push them, change stacks, pop the
// other fiber's, and `ret` lands wherever that fiber called from.
__attribute__((naked, noipa)) static void switch_fiber(Fiber& /* rdi */, Fiber& /* rsi */) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi)\n"
        "mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret");
}

// Lays out the stack as if the fiber had called switch_fiber just before `body`.
static void start(Fiber& fiber, char* stack, size_t size, void (*body)()) {
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;  // where `body` would return to; it keeps the stack aligned
    top[-2] = reinterpret_cast<void*>(body);
    fiber.stack_pointer = top - 2 - 6;
}

#else  // The C library's fibers work on any processor, but each switch costs a system call.

#include <ucontext.h>

using Fiber = ucontext_t;

static void switch_fiber(Fiber& from, Fiber& to) { swapcontext(&from, &to); }

static void start(Fiber& fiber, char* stack, size_t size, void (*body)()) {
    getcontext(&fiber);
    fiber.uc_stack.ss_sp = stack;
    fiber.uc_stack.ss_size = size;
    fiber.uc_link = nullptr;
    makecontext(&fiber, body, 0);
}

#endif
