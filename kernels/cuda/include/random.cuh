// Counter-based random numbers: the same function as random_bits in cnnlab/support/randomness.py.
#pragma once

// Counters step through the integers by 2³²/φ, and MurmurHash3's finaliser (Austin Appleby,
// public domain) scrambles the result.
__device__ inline unsigned random_bits(unsigned key, unsigned counter) {
    unsigned bits = key + (counter + 1u) * 0x9E3779B9u;
    bits ^= bits >> 16;
    bits *= 0x85EBCA6Bu;
    bits ^= bits >> 13;
    bits *= 0xC2B2AE35u;
    bits ^= bits >> 16;
    return bits;
}
