// The producer gathers the picked keys of each tile, and tells the QK warpgroup which of them count.

#include "kernels/mla/copies.cuh"
#include "ops/sparse/hopper/fp8_keys.cuh"

struct SparseSharedStorage : SharedStorage {
    alignas(4) unsigned char seen_by[STAGES][TILE_KEYS];  // as in `Step`; travels with the front
};
static_assert(sizeof(SparseSharedStorage) <= SHARED_BYTES);

struct GatheringProducer {
    const SparseCall& call;
    SparseSharedStorage& shared;
    TileScheduler scheduler{call};
    Cursor at;
    u32 splits = 0;

    METHOD int stage() const { return at.stage(); }
    METHOD u32 buffer(int part) const { return shared.address_in(at.buffers(), part); }

    METHOD void hand_over(int part) {
        shared.loaded_at(at, part).arrive_after_copies();
        shared.loaded_at(at, part).arrive();
    }

    METHOD void describe(const Located& tile) {
        if (threadIdx.x == 0) shared.meta[stage()].tile = description(call, tile.token, tile.flags);
        if (threadIdx.x % 32 < WARP_KEYS) shared.seen_by[stage()][planned_key()] = tile.key ? tile.seen_by : 0;
    }

    METHOD void load_queries(int token) {
        shared.queries_free_of(splits).wait(splits / QUERY_BUFFERS - 1);
        copy_queries(call, shared.queries_of(splits++), description(call, token, 0));
    }

    METHOD void load_front_of_queries(int token) {
        if constexpr (!FRONT_IN_REGISTERS) return;
        shared.wait_until_empty(at, BACK);
        copy_queries<FRONT, FRONT>(call, shared.keys_in(at.buffers(), BACK), description(call, token, 0));
        hand_over(BACK);
        at.pass_queries();
    }

    // The queries' buffer falls free only just before they are needed, so they should be near by then.
    METHOD void prefetch_queries(const Step& step) const {
        if (!(step.flags & STARTS_SPLIT)) return;
        const Tile tile = description(call, step.token, 0);
        const int row = tile.first_row + threadIdx.x / 32 + threadIdx.x % 32 * PRODUCER_WARPS;
        if (row >= min(tile.first_row + TILE_ROWS, tile.span.tokens * call.heads.value)) return;
        const int token = step.token + (SLIDING ? call.heads.quotient(row) : 0);
        const int head = SLIDING ? call.heads.remainder(row) : row;
        const Element* latent = call.q_latent + token * call.latent_token + head * call.latent_head;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(latent), "n"(2 * LATENT) : "memory");
        if (ROPE) prefetch_line(call.q_rope + token * call.rope_token + head * call.rope_head);
    }

    METHOD Step look_ahead() {
        const Step step = scheduler.next();
        prefetch_queries(step);
        return step;
    }

    // Calls fill(part, to) as each part falls empty. With THIRD_BACK the copies start at once then: `to` is their first
    // place, found before the wait. A split's queries come last if they have one buffer, since that frees last.
    template <class Fill>
    METHOD void load_tile(const Located& tile, Fill fill) {
        const bool needs_queries = tile.flags & STARTS_SPLIT && at.tiles > 0;
        const bool awaits_queries = needs_queries && !TWO_QUERIES;
        if (TWO_QUERIES && needs_queries) load_queries(tile.token);
        const auto load_part = [&](int part) {
            const u32 to = THIRD_BACK ? in_one_register(place_in(buffer(part), first_chunk(part), 0)) : 0;
            shared.wait_until_empty(at, part);
            if (part == FRONT && !THIRD_BACK) describe(tile);
            fill(part, to);
            if (part == FRONT && THIRD_BACK) describe(tile);
            if (part != PART_WITH_QUERIES || !awaits_queries) hand_over(part);
        };
        if (awaits_queries) load_front_of_queries(tile.token);
        const bool back_first = comes_back_first(tile.flags);
        if (back_first) load_part(BACK);
        load_part(FRONT);
        if (!back_first) load_part(BACK);
        if (awaits_queries) {
            load_queries(tile.token);
            hand_over(PART_WITH_QUERIES);
        }
        at.advance();
    }

    // Each block of a pair gathers the back's latent for one of a warp's two groups of keys, and sends it to the other.
    // Nothing may overwrite it on its way out. So both gather the rope, whose place the weights take, and a split's
    // last tile, through which the output passes. The first tile and the fronts are needed too soon for a second hop.
    METHOD void share_tile(const Located& tile) {
        constexpr int SENT_BYTES = HALF_CHUNKS * BLOCK_BYTES;  // by each warp
        const OwnVectors own(tile);
        const bool is_shared = __all_sync(ALL_LANES, !(tile.flags & (STARTS_SPLIT | ENDS_SPLIT)));
        const Cursor place = at;
        load_tile(tile, [&](int part, u32 to) {
            const bool shares = is_shared && part == BACK;
            own.copy(part, to, call.key_policy, shares ? partner() : -1);
            end_copy_group();
            if (shares && threadIdx.x % 32 == 0) shared.loaded_at(at, BACK).expect(SENT_BYTES);
        });
        if (!is_shared) return;
        wait_for_copy_groups<1>();  // the back's, which came first
        fence_async_proxy();
        __syncwarp();
        const u32 group = 2 * __shfl_sync(ALL_LANES, threadIdx.x / 32, 0) + blockIdx.y;
        const u32 start = shared.address_in(place.buffers(), BACK) + group * group_bytes(BACK);
        if (elect_one()) send_to_block(partner(), start, start, SENT_BYTES, shared.loaded_at(place, BACK));
    }

    METHOD void copy_tile(const Located& tile) {
        if constexpr (PAIRED) {
            share_tile(tile);
        } else if constexpr (THIRD_BACK) {
            const OwnVectors own(tile);
            load_tile(tile, [&](int part, u32 to) { own.copy(part, to, call.key_policy); });
        } else {
            load_tile(tile, [&](int part, u32) {
                const int first = first_chunk(part);
                copy_chunks(tile, buffer(part), first, end_chunk(part), 128 * first, call.key_policy);
            });
        }
    }

    // Loads come back in order, so the next tile's indices are asked for ahead of this tile's keys.
    METHOD void copy_tiles(Step pending) {
        load_front_of_queries(pending.token);
        load_queries(pending.token);
        while (!(pending.flags & NO_MORE_TILES)) {
            const Located tile(call, pending);
            pending = look_ahead();
            copy_tile(tile);
        }
    }

    // The indices run two tiles ahead, and their places one.
    METHOD void copy_unpacked_tiles(const Step& first) {
        Step pending = look_ahead();
        load_front_of_queries(first.token);
        load_queries(first.token);
        Placed placed(call, first);
        wait_for_previous_kernel();  // which fills the copy
        while (!(placed.step.flags & NO_MORE_TILES)) {
            const Located tile(call, placed);
            placed = Placed(call, pending);
            pending = look_ahead();
            copy_tile(tile);
        }
    }

    // One part is widened while the other comes from L2, and the next tile into L2. A warp that waits for one load
    // waits for all that it has asked for, so it waits for a part before it asks for the other.
    METHOD void widen_tiles(const Step& first) {
        Step pending = look_ahead();
        load_queries(first.token);
        Fp8Part<FRONT> front;
        Fp8Part<BACK> back;
        Located tile(call, first);
        front.read(call, tile);
        tile.prefetch();
        while (!(tile.flags & NO_MORE_TILES)) {
            front.wait();
            const Located next(call, pending);
            back.read(call, tile);
            pending = look_ahead();
            next.prefetch();
            load_tile(tile, [&](int part, u32) {
                if (part == FRONT) return front.write(tile, buffer(FRONT));
                if (FORMAT != PLAIN)
                    copy_chunks(tile, buffer(BACK), FP8_CHUNKS, CHUNKS, PACKED_ROPE_OFFSET, call.key_policy);
                back.wait();
                front.read(call, next);
                back.write(tile, buffer(BACK));
            });
            tile = next;
        }
    }

    METHOD void run() {
        scheduler.ask_for_lengths();
        if constexpr (FP8_CACHE) widen_tiles(scheduler.next());
        else if constexpr (READS_COPY) copy_unpacked_tiles(scheduler.next());
        else copy_tiles(scheduler.next());
        shared.wait_until_empty(at, THIRD_BACK ? FRONT : BACK);  // whichever falls empty last
        if (threadIdx.x == 0) shared.meta[stage()].tile.flags = NO_MORE_TILES;
        hand_over(FRONT);
        wait_for_copies();
    }
};
