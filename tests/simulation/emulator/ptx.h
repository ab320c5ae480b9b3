// Host versions of the functions in kernels/cuda/include/ptx.cuh. shim.h includes this.
#pragma once

// ---- Conversions ----

__forceinline__ unsigned pack_bf16(float first, float second) {
    return emulator::to_bf16(first) | emulator::to_bf16(second) << 16;
}

__forceinline__ unsigned pack_fp16(float first, float second) {
    return emulator::to_fp16(first) | emulator::to_fp16(second) << 16;
}

__forceinline__ float widen_fp16(unsigned short bits) { return emulator::from_fp16(bits); }

// ---- Shared memory ----

__forceinline__ char* dynamic_shared() { return emulator::dynamic_shared(); }

__forceinline__ void load_matrices(unsigned (&pairs)[4], const void* row) {
    emulator::load_matrices(pairs, row, false);
}

__forceinline__ void load_matrices_transposed(unsigned (&pairs)[4], const void* row) {
    emulator::load_matrices(pairs, row, true);
}

__forceinline__ void copy_async(void* shared, const void* global, bool exists) {
    emulator::copy_async(shared, global, exists);
}

__forceinline__ void commit_copies() { emulator::commit_copies(); }

template <int PENDING>
__forceinline__ void wait_for_copies() { emulator::wait_for_copies(PENDING); }

// ---- Tensor cores ----

__forceinline__ void mma_bf16(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                              unsigned b0, unsigned b1) {
    emulator::mma(emulator::BF16_DEPTH_16, sums, a0, a1, a2, a3, b0, b1);
}

__forceinline__ void mma_fp16(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                              unsigned b0, unsigned b1) {
    emulator::mma(emulator::FP16_DEPTH_16, sums, a0, a1, a2, a3, b0, b1);
}

__forceinline__ void mma_fp16_depth_8(float (&sums)[4], unsigned a0, unsigned a1, unsigned b0) {
    emulator::mma(emulator::FP16_DEPTH_8, sums, a0, a1, 0, 0, b0, 0);
}
