// The mma instruction, with the rounding of real tensor cores.
//
// A tensor core adds a group of products to its running sum in one go:
//
//   1. Each product is exact. Its exponent is the sum of its factors' exponents.
//   2. All terms are lined up with the largest exponent, and lose what lies more than a fixed
//      number of bits below it.
//   3. They are added exactly, and the result is cut to a float32.
//
// Both losses go toward zero, so they pile up where rounding to the nearest would cancel. Fasi,
// Higham, Mikaitis and Pranesh found this ("Numerical behavior of NVIDIA tensor cores", 2021). The
// sizes below are those that Microsoft's MMA-Sim gives for each generation of card. One thing
// differs from a card: a sum below 2⁻¹²⁶ is flushed here, and there only by the next instruction.
#include <array>
#include <utility>

#include "runtime.h"

namespace emulator {
namespace {

size_t products;     // since take_products
int group = 16;      // products that are added in one go
int kept_bits = 25;  // below the largest exponent

// One value for each of the 8 columns of the result.
using Floats = float __attribute__((vector_size(32)));
using Ints = int __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(64)));
using Longs = long long __attribute__((vector_size(64)));

#define INLINE inline __attribute__((always_inline))

constexpr int ZERO_EXPONENT = -1000;  // so that a zero never decides how the terms line up

// significand · 2^exponent. NaN and infinity are their own significands.
struct Number {
    float significand;
    int exponent;
};

template <int FRACTION_BITS, int BIAS>
const auto NUMBERS = [] {
    std::array<Number, 65536> numbers;
    for (int bits = 0; bits < 65536; bits++) {
        int field = (bits & 0x7FFF) >> FRACTION_BITS, fraction = bits & ((1 << FRACTION_BITS) - 1);
        float size = (field > 0) + float(fraction) / (1 << FRACTION_BITS);
        if (field == 2 * BIAS + 1) size = fraction ? __builtin_nanf("") : __builtin_inff();
        int exponent = size == 0 ? ZERO_EXPONENT : (field > 0 ? field : 1) - BIAS;
        numbers[bits] = {bits >> 15 ? -size : size, exponent};
    }
    return numbers;
}();

// One depth of B.
struct Numbers {
    Floats significand;
    Ints exponent;
};

INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// significand · 2^shift, without its fraction.
INLINE Ints truncated(Floats significand, Ints shift) {
    Floats power = Floats(larger(shift + 127, Ints{}) << 23);
    return __builtin_convertvector(significand * power, Ints);
}

// sums + Σ a[d] · b[d] over one group, for a row of the result.
INLINE Floats add_group(Floats sums, const Number* a, const Numbers* b, int count) {
    Ints own_exponent = (Ints(sums) >> 23 & 0xFF) - 127, top = own_exponent;
    Floats own = Floats((Ints(sums) & int(0x807FFFFF)) | 0x3F800000);
    own = own_exponent == -127 ? Floats{} : own;
    Floats special = own_exponent == 128 ? sums : Floats{};  // finite unless a term is not
    for (int d = 0; d < count; d++) {
        top = larger(top, a[d].exponent + b[d].exponent);
        special += a[d].significand * b[d].significand;
    }

    Ints unit = top - kept_bits;  // the exponent of the last bit that is kept
    Doubles total = __builtin_convertvector(truncated(own, own_exponent - unit), Doubles);
    for (int first = 0; first < count; first += 8) {
        Ints eight = {};  // more might not fit an int
#pragma GCC unroll 8
        for (int d = first; d < first + 8; d++) {
            Ints shift = a[d].exponent + b[d].exponent - unit;
            eight += truncated(a[d].significand * b[d].significand, shift);
        }
        total += __builtin_convertvector(eight, Doubles);
    }
    total *= Doubles((__builtin_convertvector(unit, Longs) + 1023) << 52);
    Doubles cut = Doubles(Longs(total) & ~((1ll << 29) - 1));  // a double has 29 more bits
    return special - special == 0 ? __builtin_convertvector(cut, Floats) : special;
}

struct Mma {
    float* sums;
    unsigned a[4], b[2];
};

// test_layouts.py holds the places of the values against NVIDIA's own description of them.
template <bool BF16, int DEPTH>
void multiply_lanes(void* const* lanes) {
    products += 16 * 8 * DEPTH;
    const auto& numbers = BF16 ? NUMBERS<7, 127> : NUMBERS<10, 15>;
    Number a[16][DEPTH];
    Numbers b[DEPTH];
    Floats sums[16];
    for (int lane = 0; lane < WARP; lane++) {
        const Mma& mine = *static_cast<Mma*>(lanes[lane]);
        int line = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            auto number = [&](unsigned two) { return numbers[two >> 16 * half & 0xFFFF]; };
#pragma GCC unroll 2
            for (int i = 0; i < DEPTH / 8; i++) {
                int d = i * 8 + pair + half;
                a[line][d] = number(mine.a[2 * i]), a[line + 8][d] = number(mine.a[2 * i + 1]);
                b[d].significand[line] = number(mine.b[i]).significand;
                b[d].exponent[line] = number(mine.b[i]).exponent;
            }
            sums[line][pair + half] = mine.sums[half];
            sums[line + 8][pair + half] = mine.sums[2 + half];
        }
    }
    int count = group < DEPTH ? group : DEPTH;
    for (int first = 0; first < DEPTH; first += count)
        for (int row = 0; row < 16; row++)
            sums[row] = add_group(sums[row], a[row] + first, b + first, count);
    for (int lane = 0; lane < WARP; lane++) {
        float* mine = static_cast<Mma*>(lanes[lane])->sums;
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) mine[i] = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

}  // namespace

void mma(Shape shape, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
         unsigned b1) {
    constexpr WarpInstruction BY_SHAPE[] = {
        multiply_lanes<true, 16>, multiply_lanes<false, 16>, multiply_lanes<false, 8>};
    Mma operands = {sums, {a0, a1, a2, a3}, {b0, b1}};
    whole_warp(BY_SHAPE[shape], &operands, __builtin_return_address(0));
}

extern "C" EXPORT size_t take_products() { return std::exchange(products, 0); }

// For the next launch: 75 for sm_75.
extern "C" EXPORT void set_architecture(int architecture) {
    group = architecture < 90 ? 8 : 16;
    kept_bits = architecture < 90 ? 24 : 25;
}

}  // namespace emulator
