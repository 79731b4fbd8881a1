// The functions that the expressions of semantics.py call, and the matrix units' products.
#pragma once
#include "wave.h"

// These two ignore a NaN, and order -0 below 0.
template <class T> static inline T lesser(T x, T y) {
    return x != x ? y : y != y ? x : x == y ? as<T>(bits(x) | bits(y)) : x < y ? x : y;
}
template <class T> static inline T greater(T x, T y) {
    return x != x ? y : y != y ? x : x == y ? as<T>(bits(x) & bits(y)) : x > y ? x : y;
}

static inline i64 saturated(f64 x, f64 low, f64 high) { return x != x ? 0 : x < low ? low : x > high ? high : x; }

static inline f32 fused(f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }
static inline f64 fused(f64 x, f64 y, f64 z) { return __builtin_fma(x, y, z); }
static inline f16 fused(f16 x, f16 y, f16 z) { return (f64)x * y + z; }

static inline u32 reversed_bits(u32 x) {
    u32 result = 0;
    for (int n = 0; n < 32; n++) result = result << 1 | (x >> n & 1);
    return result;
}

static inline u32 to_bfloat16(f32 x) {
    u32 raw = bits(x);
    return x != x ? raw >> 16 | 64 : (raw + 0x7fff + (raw >> 16 & 1)) >> 16;
}

// Each byte of `picks` chooses one of eight bytes, or a sign, or a constant.
static inline u32 permuted_bytes(u64 bytes, u32 picks) {
    u32 result = 0;
    for (int n = 0; n < 32; n += 8) {
        u32 pick = picks >> n & 255;
        u32 byte = pick > 12 ? 255 : pick == 12 ? 0 : pick > 7 ? 255 * (bytes >> (16 * (pick - 8) + 15) & 1) : bytes >> 8 * pick;
        result |= (byte & 255) << n;
    }
    return result;
}

static inline u32 by_truth_table(u32 x, u32 y, u32 z, int table) {
    u32 result = 0;
    for (int n = 0; n < 8; n++)
        if (table >> n & 1) result |= (n & 4 ? x : ~x) & (n & 2 ? y : ~y) & (n & 1 ? z : ~z);
    return result;
}

// The bit that v_cmp_class tests: the two kinds of NaN, and then from -inf up to inf.
template <class T> static inline int float_class(T x) {
    if (x != x) return bits(x) >> (sizeof x == 8 ? 51 : 22) & 1;
    int rank = __builtin_isinf(x) ? 3 : __builtin_isnormal(x) ? 2 : x != 0;
    return __builtin_signbit(x) ? 5 - rank : 6 + rank;
}

struct bf16 {
    u16 raw;
    operator f32() const { return as<f32>((u32)raw << 16); }
};

// v_mfma and v_wmma: add the product of [SIZE, DEPTH] and [DEPTH, SIZE] to [SIZE, SIZE], rounding after each term.
template <class Sum, class Left, class Right, int SIZE, int DEPTH, bool RADEON>
static inline void multiply_matrices(Wave& wave, const Step& step) {
    constexpr int HOLDERS = RADEON ? 16 : 64, EACH = DEPTH * SIZE / HOLDERS;  // a Radeon's other lanes hold copies
    const Operand &target = step.operands[0], &addend = step.operands[3];
    Sum factors[2][DEPTH][SIZE], sums[SIZE][SIZE];
    for (int side = 0; side < 2; side++)
        for (int item = 0; item < EACH; item++)
            for (int lane = 0; lane < HOLDERS; lane++) {
                const Operand& from = step.operands[1 + side];
                int byte = item * sizeof(Left);
                u32 raw = (from.kind == VECTOR ? wave.v[from.at + byte / 4][lane] : (u32)from.at) >> byte % 4 * 8;
                factors[side][lane / SIZE * EACH + item][lane % SIZE] = side ? (Sum)as<Right>(raw) : (Sum)as<Left>(raw);
            }
    auto sum_in = [&](int word, int lane) -> Sum& {
        int row = RADEON ? 2 * word + lane / 16 : word / 4 * 8 + lane / SIZE * 4 + word % 4;
        return sums[row][lane % SIZE];
    };
    for (int word = 0; word < target.words; word++)
        EACH_LANE sum_in(word, lane) = as<Sum>(addend.kind == VECTOR ? wave.v[addend.at + word][lane] : addend.at);
    for (int row = 0; row < SIZE; row++)
        for (int term = 0; term < DEPTH; term++)
            for (int column = 0; column < SIZE; column++) sums[row][column] += factors[0][term][row] * factors[1][term][column];
    for (int word = 0; word < target.words; word++) EACH_LANE wave.v[target.at + word][lane] = bits(sum_in(word, lane));
}
