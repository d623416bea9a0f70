// The producer gathers the picked keys byte for byte, and each split's queries.

#include "ops/sparse/hopper/fp8/queries.cuh"

struct Producer {
    const SparseCall& call;
    SharedStorage& shared;
    u32 steps = 0, splits = 0, converted_splits = 0;

    // Eight neighbouring threads take a row.
    METHOD void load_queries(int token) {
        shared.queries_free.wait(splits++ - 1);
        const int row = threadIdx.x / 8, head = first_row_of(0) + row, column = threadIdx.x % 8 * 8;
        const Element* latent = call.q_latent + token * call.latent_token + head * call.latent_head;
        const Element* rope = call.q_rope + token * call.rope_token + head * call.rope_head;
#pragma unroll
        for (int start = 0; start < LATENT + ROPE; start += 64)
            copy_vector(shared_address(shared.queries[row]) + 2 * (start + column),
                        (start < LATENT ? latent + start : rope) + column, head < call.heads.value);
        shared.queries_loaded.arrive_after_copies();
    }

    // Runs one tile after the queries were asked for, and before the next are.
    METHOD void hand_over_queries() {
        if (!PRODUCER_CONVERTS || converted_splits == splits) return;
        shared.queries_loaded.wait(converted_splits++);
        if constexpr (BFLOAT16) convert_queries(shared);
        shared.queries_converted.arrive();
    }

    // Eight lanes take the part of a key that lies in one line of the cache. Skipped keys arrive as zeros.
    METHOD void gather(const Located& tile, int stage) {
        const int first_key = threadIdx.x / 32 * WARP_KEYS + threadIdx.x % 32 / 8;
        const u32 first_row = in_one_register(shared_address(shared.keys[stage][first_key]));
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u64 key = of_pass(tile.key, pass);
            const int first = threadIdx.x % 8 * 16 - int(key % 128);
            const u32 to = first_row + 4 * pass * ROW_BYTES;
#pragma unroll
            for (int line = 0; line < KEY_BYTES + 112; line += 128)
                if ((line > 0 || first >= 0) && (line + 128 <= KEY_BYTES || first + line < KEY_BYTES))
                    copy_key_vector(to + first + line, key + first + line, key, call.key_policy);
        }
        if (threadIdx.x % 32 >= WARP_KEYS) return;
        shared.seen[stage][planned_key()] = tile.key;
        if constexpr (FORMAT == DEEPSEEK_V4)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                         ::"r"(shared_address(shared.keys[stage][planned_key()] + V4_ROW_BYTES)), "l"(tile.v4_scales),
                         "r"(tile.key ? 8 : 0) : "memory");
    }

    METHOD void load_tile(const Located& tile) {
        const int stage = steps % STAGES;
        shared.empty[stage].wait(steps / STAGES - 1);
        gather(tile, stage);
        if (threadIdx.x == 0) shared.meta[stage].tile = description(call, tile.token, tile.flags);
        shared.loaded[stage].arrive_after_copies();
        shared.loaded[stage].arrive();
        hand_over_queries();
        if (tile.flags & STARTS_SPLIT && steps > 0) load_queries(tile.token);
        ++steps;
    }

    // Loads come back in order, so the next tile's indices are asked for ahead of this tile's keys.
    METHOD void run() {
        TileScheduler scheduler(call);
        scheduler.ask_for_lengths();
        load_queries(share_of(call.schedule, 0).token);
        // The first turn only asks for indices. Code runs slowly the first time, so this has one copy of the scheduler.
        for (Step pending = {-1, 0, -1}; !(pending.flags & NO_MORE_TILES);) {
            const Located tile(call, pending);
            pending = scheduler.next();
            if (tile.token >= 0) load_tile(tile);
        }
        hand_over_queries();
        wait_for_copies();
    }
};
