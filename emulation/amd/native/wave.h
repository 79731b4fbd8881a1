// The state of a wave, and how an instruction reads and writes its operands.
#pragma once
#include <stdint.h>

// The types, named as in mnemonics.
using u64 = uint64_t; using u32 = uint32_t; using u16 = uint16_t; using u8 = uint8_t;
using i64 = int64_t; using i32 = int32_t; using i16 = int16_t; using i8 = int8_t;
using b64 = u64; using b32 = u32; using b16 = u16;
using f64 = double; using f32 = float; using f16 = _Float16;

#define memcpy __builtin_memcpy
#define EACH_LANE for (int lane = 0, lanes = wave.lanes & 96; lane < lanes; lane++)  // 32 or 64: no loop has a remainder
#define EACH_LANE_IN(mask) for (u64 left = mask, lane; left && (lane = __builtin_ctzll(left), 1); left &= left - 1)

enum { VCC = 106, M0 = 124, EXEC = 126 };  // among the scalar registers
enum State { RUNNING, AT_BARRIER, ENDED };

// Operand and Step are laid out as operands.py and steps.py pack them, and are described there.
enum Kind { CONSTANT, SCALAR, VECTOR };
enum Mode { PAD, EXTEND_OR_PRESERVE, WIDEN_HALF };
enum Space { GLOBAL, LDS, BUFFER, SCRATCH };
enum Dpp { CROSSES = 1, ZERO_IF_MISSING = 2, READS_INACTIVE = 4 };
struct Wave;
struct Operand { i64 kind, at, words, shift, bits, mode, clear, flip; };
struct Step {
    void (*run)(Wave&, const Step&);
    Operand operands[6];
    i64 immediate, space, dpp, enabled_lanes;
    i8 source_lanes[64];
};

// A load into the LDS that has been issued and not yet waited for.
struct PendingLoad {
    i64 number, at, size;  // which of the wave's memory instructions it is, its address, and the bytes of a lane
    u64 lanes;
    char data[64][16];
};

struct Wave {
    u32 s[256];
    u32 v[520][64];  // 256 vector registers, 256 accumulators, and spares for instructions that take several steps
    int lanes, pc, scc;
    State state;
    char *lds, *scratch;
    i64 lds_bytes, scratch_bytes;
    i64 issued, first_pending, last_pending;
    PendingLoad pending[64];  // a ring
};

// A 64-bit value in each lane. It points into the registers where it can, and otherwise at its own copy.
struct Values {
    const u32 *low, *high;
    u32 copy[2][64];
    u64 operator[](int lane) const { return low[lane] | (u64)high[lane] << 32; }
};

struct Results {
    u32 low[64], high[64];
    void set(int lane, u64 value) { low[lane] = value, high[lane] = value >> 32; }
};

template <class T> static inline T as(u64 raw) { T value; memcpy(&value, &raw, sizeof value); return value; }
static inline u64 bits(f64 value) { return __builtin_bit_cast(u64, value); }
static inline u64 bits(f32 value) { return __builtin_bit_cast(u32, value); }
static inline u64 bits(f16 value) { return __builtin_bit_cast(u16, value); }
template <class T> static inline u64 bits(T value) { return (u64)value & ~0ull >> (64 - 8 * sizeof value); }

static inline i64 bit_field(u64 x, int at, int size, bool is_signed) {
    if (!size) return 0;
    x = (u64)(is_signed ? (i64)x >> at : x >> at) << (64 - size);
    return is_signed ? (i64)x >> (64 - size) : x >> (64 - size);
}

static inline u64 lane_mask(Wave& wave, int at) {
    return wave.s[at] | (wave.lanes == 64 ? (u64)wave.s[at + 1] << 32 : 0);
}

static inline u64 active_lanes(Wave& wave) { return lane_mask(wave, EXEC); }

static inline u64 read_scalar(Wave& wave, const Operand& from) {
    if (from.kind == CONSTANT) return from.at;
    return wave.s[from.at] | (from.words > 1 ? (u64)wave.s[from.at + 1] << 32 : 0);
}

static inline void write_scalar(Wave& wave, const Operand& to, u64 value) {
    if (to.kind != SCALAR) return;
    wave.s[to.at] = value;
    if (to.words > 1) wave.s[to.at + 1] = value >> 32;
}

void read_vector(Wave&, const Operand&, Values&);
// Read a step's first source, moved between lanes if DPP asks for that. Returns the lanes that the step may write.
u64 read_first_source(Wave&, const Step&, Values&);
void write_vector(Wave&, const Operand&, const Results&, u64 lanes);

#ifdef CORE
void read_vector(Wave& wave, const Operand& from, Values& values) {
    static const u32 zeros[64] = {};
    u32 *low = values.copy[0], *high = values.copy[1];
    if (from.kind == VECTOR) {
        values.low = wave.v[from.at], values.high = from.words > 1 ? wave.v[from.at + 1] : zeros;
    } else {
        u64 value = read_scalar(wave, from);
        EACH_LANE low[lane] = value, high[lane] = value >> 32;
        values.low = low, values.high = high;
    }
    if (!(from.bits | from.clear | from.flip)) return;
    const Operand how = from;
    u64 changed[64];
    EACH_LANE changed[lane] = values[lane];
    if (how.bits) EACH_LANE changed[lane] = (u32)bit_field(changed[lane], how.shift, how.bits, how.mode == EXTEND_OR_PRESERVE);
    if (how.mode == WIDEN_HALF) EACH_LANE changed[lane] = bits((f32)as<f16>(changed[lane]));
    EACH_LANE changed[lane] = (changed[lane] & ~how.clear) ^ how.flip;
    EACH_LANE low[lane] = changed[lane], high[lane] = changed[lane] >> 32;
    values.low = low, values.high = high;
}

u64 read_first_source(Wave& wave, const Step& step, Values& values) {
    u64 active = active_lanes(wave), written = active & step.enabled_lanes;
    Values unmoved;
    read_vector(wave, step.operands[1], step.dpp ? unmoved : values);
    if (!step.dpp) return written;
    EACH_LANE {
        int from = step.source_lanes[lane];
        bool found = from >= 0 && (active >> from & 1 || step.dpp & READS_INACTIVE);
        values.copy[0][lane] = found ? unmoved.low[from] : 0;
        values.copy[1][lane] = found ? unmoved.high[from] : 0;
        if (!found && !(step.dpp & ZERO_IF_MISSING)) written &= ~(1ull << lane);
    }
    values.low = values.copy[0], values.high = values.copy[1];
    return written;
}

void write_vector(Wave& wave, const Operand& to, const Results& __restrict results, u64 written) {
    if (to.kind != VECTOR) return;
    u32 *low = wave.v[to.at], *high = wave.v[to.at + 1];
    if (to.bits) {
        u32 shift = to.shift, part = ((1u << to.bits) - 1) << shift, kept = to.mode == PAD ? 0 : ~part;
        EACH_LANE_IN(written) low[lane] = (low[lane] & kept) | (results.low[lane] << shift & part);
    } else if (__builtin_popcountll(written) == wave.lanes) {
        EACH_LANE low[lane] = results.low[lane];
        if (to.words > 1) EACH_LANE high[lane] = results.high[lane];
    } else {
        EACH_LANE_IN(written) low[lane] = results.low[lane];
        if (to.words > 1) EACH_LANE_IN(written) high[lane] = results.high[lane];
    }
}
#endif
