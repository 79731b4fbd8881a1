// Run a grid of workgroups, one after another.
#pragma once
#include <stdlib.h>
#include "memory.h"

// As `Dispatch` in program.py.
struct Dispatch {
    i64 grid[3], has_group_id[3], lanes, waves, lds_bytes, scratch_bytes, user_count;
    u32 user_registers[32];
};

constexpr i64 MOST_STEPS = 200'000'000;  // of one workgroup. After these it is taken to loop for ever

static void start_wave(Wave& wave, const Dispatch& dispatch, int number, const i64* group_id, char* memory) {
    wave.lanes = dispatch.lanes, wave.state = RUNNING, wave.pc = wave.scc = 0;
    wave.issued = wave.first_pending = wave.last_pending = 0;
    wave.lds = memory, wave.lds_bytes = dispatch.lds_bytes, wave.scratch_bytes = dispatch.scratch_bytes;
    wave.scratch = memory + dispatch.lds_bytes + number * dispatch.lanes * dispatch.scratch_bytes;
    memcpy(wave.s, dispatch.user_registers, 4 * dispatch.user_count);
    for (int axis = 0, at = dispatch.user_count; axis < 3; axis++)
        if (dispatch.has_group_id[axis]) wave.s[at++] = group_id[axis];
    wave.s[EXEC] = ~0u, wave.s[EXEC + 1] = wave.lanes == 64 ? ~0u : 0;
    EACH_LANE wave.v[0][lane] = number * wave.lanes + lane;
}

// Each wave runs alone up to a barrier. Returns -1, or the position of a wave that does not stop.
static i64 run_workgroup(const Step* code, Wave* waves, int count, bool backwards) {
    for (i64 left = count, steps = 0; left;)
        for (int n = 0; n < count; n++) {
            Wave& wave = waves[backwards ? count - 1 - n : n];
            if (wave.state == ENDED) continue;
            for (wave.state = RUNNING; wave.state == RUNNING;) {
                if (++steps > MOST_STEPS) return wave.pc;
                const Step& step = code[wave.pc++];
                step.run(wave, step);
            }
            left -= wave.state == ENDED;
        }
    return -1;
}

// The order of the waves alternates between workgroups, so that a missing barrier shows. Returns as `run_workgroup`.
extern "C" i64 launch(const Step* code, const Dispatch& dispatch) {
    static thread_local bool backwards;
    const i64* grid = dispatch.grid;
    Wave* waves = (Wave*)malloc(dispatch.waves * sizeof(Wave));
    char* memory = (char*)malloc(dispatch.lds_bytes + dispatch.waves * dispatch.lanes * dispatch.scratch_bytes + 16);
    __builtin_memset(waves, UNDEFINED_BYTE, dispatch.waves * sizeof(Wave));
    i64 stuck = -1;
    for (i64 group = 0; group < grid[0] * grid[1] * grid[2] && stuck < 0; group++) {
        i64 id[3] = {group % grid[0], group / grid[0] % grid[1], group / grid[0] / grid[1]};
        __builtin_memset(memory, UNDEFINED_BYTE, dispatch.lds_bytes);
        for (int n = 0; n < dispatch.waves; n++) start_wave(waves[n], dispatch, n, id, memory);
        stuck = run_workgroup(code, waves, dispatch.waves, backwards = !backwards);
    }
    free(waves), free(memory);
    return stuck;
}
