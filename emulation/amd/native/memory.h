// Loads and stores. A step's operands are its target, up to three that make the address, and its data.
#pragma once
#include "wave.h"

constexpr int UNDEFINED_BYTE = 0xA5;  // fills whatever a correct kernel would not read
constexpr u32 PER_LANE = 1 << 23;  // ADD_TID_ENABLE, in the last word of a buffer's descriptor

// Where each lane points, and how many bytes it may touch there. Beyond a buffer or the LDS, reads give zero.
struct Addresses {
    char* start[64];
    i64 room[64];
};

void locate(Wave&, const Step&, Addresses&);
void load(Wave&, const Step&, int size, bool is_signed);
void store(Wave&, const Step&, int size, bool high_half);
void load_transposed(Wave&, const Step&, int item_size);
void load_into_lds(Wave&, const Step&, int size);
void wait_for_memory(Wave&, i64 outstanding);

#ifdef CORE
void locate(Wave& wave, const Step& step, Addresses& found) {
    Values offsets;
    read_vector(wave, step.operands[1], offsets);
    u64 base = read_scalar(wave, step.operands[2]), immediate = step.immediate;
    wave.issued += step.space != LDS;
    if (step.space == GLOBAL) {
        EACH_LANE found.start[lane] = (char*)(base + offsets[lane] + immediate), found.room[lane] = 16;
        return;
    }
    char* start = wave.lds;
    i64 size = wave.lds_bytes, stride = 0;
    if (step.space == SCRATCH) start = wave.scratch, size = stride = wave.scratch_bytes, immediate += base;
    if (step.space == BUFFER && wave.s[step.operands[2].at + 3] & PER_LANE) {  // how gfx90a reaches its scratch
        start = wave.scratch, size = stride = wave.scratch_bytes;
        immediate += (u32)read_scalar(wave, step.operands[3]) / wave.lanes;
    } else if (step.space == BUFFER) {
        start = (char*)(base << 16 >> 16) + (u32)read_scalar(wave, step.operands[3]);
        size = wave.s[step.operands[2].at + 2];
    }
    EACH_LANE {
        u32 offset = offsets.low[lane] + immediate;
        found.start[lane] = start + lane * stride + offset, found.room[lane] = size - offset;
    }
}

void load(Wave& wave, const Step& step, int size, bool is_signed) {
    Addresses from;
    locate(wave, step, from);
    u64 active = active_lanes(wave);
    Operand to = step.operands[0];
    to.words = 1;
    for (int done = 0; done < size; done += 4, to.at++) {
        Results results;
        EACH_LANE_IN(active) {
            char* at = from.start[lane] + done;
            u32& word = results.low[lane];
            if (from.room[lane] < (size < 4 ? size : done + 4)) word = 0;
            else if (size == 1) word = is_signed ? *(i8*)at : *(u8*)at;
            else if (size == 2) word = is_signed ? *(i16*)at : *(u16*)at;
            else memcpy(&word, at, 4);
        }
        write_vector(wave, to, results, active);
    }
}

void store(Wave& wave, const Step& step, int size, bool high_half) {
    Addresses to;
    locate(wave, step, to);
    for (int done = 0; done < size; done += 4) EACH_LANE_IN(active_lanes(wave)) {
        char* at = to.start[lane] + done;
        u32 word = wave.v[step.operands[4].at + done / 4][lane] >> 16 * high_half;
        if (to.room[lane] < (size < 4 ? size : done + 4)) continue;
        if (size == 1) *at = word;
        else if (size == 2) memcpy(at, &word, 2);
        else memcpy(at, &word, 4);
    }
}

// Each lane reads eight bytes, and each 16 lanes transpose what they have read.
void load_transposed(Wave& wave, const Step& step, int item_size) {
    Addresses from;
    Results results;
    locate(wave, step, from);
    int items = 8 / item_size;
    EACH_LANE {
        char gathered[8] = {};
        for (int item = 0; item < items; item++) {
            int reader = (lane & ~15) + item * 16 / items + lane % 16 / items;
            if (from.room[reader] >= 8) memcpy(gathered + item * item_size, from.start[reader] + lane % items * item_size, item_size);
        }
        results.set(lane, __builtin_bit_cast(u64, gathered));
    }
    write_vector(wave, step.operands[0], results, active_lanes(wave));
}

static void write_lds(Wave& wave, const PendingLoad& load, bool arrived) {
    EACH_LANE_IN(load.lanes) {
        i64 at = load.at + lane * load.size;
        if (at + load.size > wave.lds_bytes) continue;
        if (arrived) memcpy(wave.lds + at, load.data[lane], load.size);
        else __builtin_memset(wave.lds + at, UNDEFINED_BYTE, load.size);
    }
}

// The lanes' data go side by side, from the address in M0. That place is spoilt at once and filled only when the wave
// waits for it, so a kernel goes wrong here if it reads a buffer too early or reuses one too soon.
void load_into_lds(Wave& wave, const Step& step, int size) {
    wait_for_memory(wave, 63);  // as many as the hardware counts
    Addresses from;
    locate(wave, step, from);
    PendingLoad& load = wave.pending[wave.last_pending++ % 64];
    load = {wave.issued, (wave.s[M0] & 0x3FFFF) + step.immediate, size, active_lanes(wave)};
    EACH_LANE_IN(load.lanes)
        for (int done = 0; done < size && done + 4 <= from.room[lane]; done += 4)
            memcpy(load.data[lane] + done, from.start[lane] + done, 4);
    write_lds(wave, load, false);
}

// s_waitcnt vmcnt: all but the last few memory instructions complete, in order.
void wait_for_memory(Wave& wave, i64 outstanding) {
    for (; wave.first_pending < wave.last_pending; wave.first_pending++) {
        const PendingLoad& load = wave.pending[wave.first_pending % 64];
        if (load.number > wave.issued - outstanding) return;
        write_lds(wave, load, true);
    }
}
#endif
