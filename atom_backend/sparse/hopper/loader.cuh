// The loader gathers the picked keys of each tile, and tells the scorer which of them count.

#include "decode/hopper/copies.cuh"
#include "sparse/hopper/fp8_keys.cuh"

struct SparseShared : Shared {
    alignas(4) bool seen[STAGES][TILE_KEYS];  // travels with the front
};
static_assert(sizeof(SparseShared) <= SHARED_BYTES);

struct GatheringLoader {
    const SparseCall& call;
    SparseShared& shared;
    Walk& walk;
    u32 steps = 0, runs = 0;

    METHOD int stage() const { return steps % STAGES; }
    METHOD u32 stage_keys() const { return shared_address(shared.keys[stage()]); }
    METHOD void wait_until_empty(int part) { shared.empty[stage()][part].wait(steps / STAGES - 1); }
    METHOD u64 policy() const { return call.key_policy; }

    // Once for the copies of each thread, and once for the stores of each warp.
    METHOD void hand_over(int part) {
        shared.loaded[stage()][part].arrive_after_copies();
        shared.loaded[stage()][part].arrive_as_warp();
    }

    static METHOD Tile description(int token, int flags) {
        const int slot = !(flags & IS_PIECE) ? -1 : int(flags & TAKES_SINK ? gridDim.x + blockIdx.x : blockIdx.x);
        return {flags, 0, 0, first_row_of(0), {token, 1}, slot};
    }

    METHOD void describe(const Located& tile) {
        if (threadIdx.x == 0) shared.notes[stage()].tile = description(tile.token, tile.flags);
        if (threadIdx.x % 32 < WARP_KEYS) shared.seen[stage()][planned_key()] = tile.key;
    }

    METHOD void load_queries(int token) {
        shared.queries_free.wait(runs++ - 1);
        if (threadIdx.x < WARPGROUP) copy_queries(call.rows, shared.queries, description(token, 0));
    }

    // The queries' buffer falls free only just before they are needed, so they should be near by then.
    METHOD void prefetch_queries(const Step& step) const {
        if (!(step.flags & STARTS_RUN)) return;
        const int head = first_row_of(0) + threadIdx.x / 32 + threadIdx.x % 32 * LOADING_WARPS;
        if (head >= min(first_row_of(0) + TILE_ROWS, call.rows.heads.value)) return;
        prefetch_bytes(call.rows.q_latent + step.token * call.rows.latent_token + head * call.rows.latent_head, 2 * LATENT);
        if (ROPE) prefetch_line(call.rows.q_rope + step.token * call.rows.rope_token + head * call.rows.rope_head);
    }

    METHOD Step look_ahead() {
        const Step step = walk.next();
        prefetch_queries(step);
        return step;
    }

    // Calls fill(part) as each part falls empty. A run's queries come last, since their buffer frees last.
    template <class Fill>
    METHOD void load_tile(const Located& tile, Fill fill) {
        const bool awaits_queries = tile.flags & STARTS_RUN && steps > 0;
#pragma unroll
        for (int part = FRONT; part <= BACK; ++part) {
            wait_until_empty(part);
            if (part == FRONT) describe(tile);
            fill(part);
            if (part == BACK || !awaits_queries) hand_over(part);
        }
        if (awaits_queries) {
            load_queries(tile.token);
            hand_over(FRONT);
        }
        ++steps;
    }

    METHOD void copy_tiles(const Step& first) {
        load_queries(first.token);
        Located tile(call, first);
        Step pending = look_ahead();
        while (!(tile.flags & NO_MORE_TILES)) {
            load_tile(tile, [&](int part) {
                tile.copy(stage_keys(), first_chunk(part), end_chunk(part), 128 * first_chunk(part), policy());
            });
            tile = Located(call, pending);
            if (steps > 1) tile.prefetch();
            pending = look_ahead();
        }
    }

    // While one tile comes from L2 into the registers, the next comes into L2. A warp that waits for one load waits
    // for all that it has asked for, so each turn asks for its keys and indices together, and waits once.
    METHOD void widen_tiles(const Step& first) {
        Step pending = look_ahead();
        load_queries(first.token);
        Located tile(call, first);
        if (FORMAT != PLAIN && tile.key) prefetch_line(reinterpret_cast<const char*>(tile.key) + KEY_BYTES - 16);
        while (!(tile.flags & NO_MORE_TILES)) {
            const Located next(call, pending);
            const Fp8Keys keys(tile, call.rows.q_latent + tile.token * call.rows.latent_token, policy());
            next.prefetch();
            pending = look_ahead();
            load_tile(tile, [&](int part) {
                if (FORMAT != PLAIN && part == BACK)
                    tile.copy(stage_keys(), FP8_CHUNKS, CHUNKS, PACKED_ROPE_OFFSET, policy());
                keys.write(part, stage_keys());
            });
            tile = next;
        }
    }

    METHOD void run() {
        walk.ask_for_lengths();
        if (const Step first = walk.next(); !(first.flags & NO_MORE_TILES)) {
            if constexpr (HAS_FP8) widen_tiles(first);
            else copy_tiles(first);
        }
        wait_until_empty(BACK);
        if (threadIdx.x == 0) shared.notes[stage()].tile.flags = NO_MORE_TILES;
        hand_over(FRONT);
        wait_for_copies();
    }
};
