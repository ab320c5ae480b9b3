// Host versions of the functions in kernels/ptx.cuh. shim.h includes this.
#pragma once

// ---- Conversions ----

__forceinline__ unsigned pack_bf16(float first, float second) {
    return emulator::to_bf16(first) | emulator::to_bf16(second) << 16;
}

__forceinline__ unsigned pack_fp16(float first, float second) {
    return emulator::to_fp16(first) | emulator::to_fp16(second) << 16;
}

__forceinline__ float widen_fp16(unsigned short bits) { return emulator::from_fp16(bits); }
