// Conversions between float and the two 16-bit formats, in plain C++.
#pragma once

#define EMULATOR_PURE inline __attribute__((always_inline))

namespace emulator {

// bits / 2^shift, rounded to the nearest, ties to even.
EMULATOR_PURE unsigned shift_and_round(unsigned bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

EMULATOR_PURE unsigned to_bf16(float x) {
    return x != x ? 0x7FFF : shift_and_round(__builtin_bit_cast(unsigned, x), 16);
}

EMULATOR_PURE unsigned to_fp16(float x) {
    if (x != x) return 0x7FFF;
    unsigned sign = __builtin_bit_cast(unsigned, x) >> 31 << 15;
    float size = __builtin_fabsf(x);
    if (size >= 65520.0f) return sign | 0x7C00;
    // A denormal counts units of 2⁻²⁴, which is the last place of a float between ½ and 1.
    if (size < 0x1p-14f) return sign | (__builtin_bit_cast(unsigned, size + 0.5f) - 0x3F000000);
    return sign | shift_and_round(__builtin_bit_cast(unsigned, size) - ((127 - 15) << 23), 13);
}

EMULATOR_PURE float from_fp16(unsigned short bits) {
    unsigned size = bits & 0x7FFF;
    float value = size < 0x0400   ? size * 0x1p-24f
                  : size < 0x7C00 ? __builtin_bit_cast(float, (size << 13) + ((127 - 15) << 23))
                                  : __builtin_bit_cast(float, size << 13 | 0x7F800000);
    return bits >> 15 ? -value : value;
}

}  // namespace emulator
