// The instructions that CUDA C++ has no words for, each wrapped in a function. All inline PTX
// (the GPU's assembly language) is here. The tests' emulator brings its own versions, and
// test_inline_assembly.py runs these.
//
// A 32-bit `unsigned` holds a pair of 16-bit numbers, the first in its low half.
#pragma once
#ifndef CNNLAB_EMULATOR

// ---- Conversions. They round to the nearest, ties to even. NaN and infinity travel. ----

__device__ __forceinline__ unsigned pack_bf16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ __forceinline__ unsigned pack_fp16(float first, float second) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#else
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair)
        : "f"(first), "f"(second));
#endif
    return pair;
}

__device__ __forceinline__ float widen_fp16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// ---- Shared memory ----

// The bytes that the launch asked for.
__device__ __forceinline__ char* dynamic_shared() {
    extern __shared__ __align__(128) char dynamic_bytes[];
    return dynamic_bytes;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
}

// Starts to copy 16 bytes from global to shared memory, past the registers (from sm_80).
// If `exists` is false, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(exists ? 16 : 0)
                 : "memory");
}

// Makes a group of the copies that this thread has started since its last group.
__device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads four 8×8 matrices of 16-bit values. Lanes 8i to 8i + 7 each point at a row of
// matrix i. Lane l gets, in pairs[i], columns 2·(l % 4) and the next of its row l / 4.
__device__ __forceinline__ void load_matrices(unsigned (&pairs)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same, with each matrix transposed on the way.
__device__ __forceinline__ void load_matrices_transposed(unsigned (&pairs)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// ---- Tensor cores. A warp computes sums (16×8) += A (16×depth) · B (8×depth)ᵀ. ----
//
// A, B and the sums are cut into 8×8 matrices, each spread over the lanes as load_matrices leaves
// it. a0 and a1 are A's upper and lower rows at depths 0 to 7, and a2 and a3 at depths 8 to 15.
// b0 and b1 are B at those depths. sums[0, 1] are in the upper rows and sums[2, 3] in the lower.

#define MMA_DEPTH_16(name, type)                                                                \
    __device__ __forceinline__ void name(float (&sums)[4], unsigned a0, unsigned a1,            \
                                         unsigned a2, unsigned a3, unsigned b0, unsigned b1) {  \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "             \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
                     : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                   \
    }

MMA_DEPTH_16(mma_bf16, "bf16")  // from sm_80
MMA_DEPTH_16(mma_fp16, "f16")   // from sm_80

// sm_75 has only this one.
__device__ __forceinline__ void mma_fp16_depth_8(
    float (&sums)[4], unsigned a0, unsigned a1, unsigned b0) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a0), "r"(a1), "r"(b0));
}

#endif
