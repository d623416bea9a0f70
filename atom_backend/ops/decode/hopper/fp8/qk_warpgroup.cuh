// The QK warpgroup widens each tile's keys in registers, computes Q K^T, and leaves the PV warpgroups the weights, P.

#include "ops/decode/hopper/fp8/queries.cuh"
#include "ops/decode/hopper/fp8/lazy_softmax.cuh"

// Where this lane's part of its warp's 16 keys lies, in steps of 32 bytes.
struct OwnKeys {
    u32 in_first_line[4];

    METHOD OwnKeys(const char* keys, u32 thread = threadIdx.x) {
        const u32 lane = thread % 32, key = 16 * (thread / 32 % 4) + key_in_place(lane % 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) in_first_line[i] = shared_address(keys) + key_offset(key, 32 * i + lane / 16 * 16);
    }

    // The shuffles make the compiler work them out here and hold them in registers. It would otherwise do so for each
    // tile, or once for all splits and spill them.
    static METHOD OwnKeys kept(const char* keys) {
        OwnKeys own(keys, __shfl_sync(ALL_LANES, threadIdx.x, threadIdx.x % 32));
#pragma unroll
        for (u32& address : own.in_first_line) address = __shfl_sync(ALL_LANES, address, threadIdx.x % 32);
        return own;
    }

    METHOD OwnKeys in_stage(int stage) const {
        OwnKeys moved = *this;
#pragma unroll
        for (u32& address : moved.in_first_line) address += stage * TILE_KEYS * WIDTH;
        return moved;
    }

    METHOD u32 at(int step) const { return in_first_line[step % 4] + step / 4 * BLOCK_BYTES; }
};

// A chunk is the columns of a warp's 16 keys that one group of wgmmas takes.
constexpr int CHUNK_MMAS = LONG_CHUNKS ? 6 : 4, KEY_CHUNKS = WIDTH / 16 / CHUNK_MMAS;

// Two chunks are on their way to the tensor cores: one widened, and the next read.
struct Chunks {
    u32 pairs[4 * CHUNK_MMAS], bytes[2 * CHUNK_MMAS];

    // With a loop here, the compiler leaves the whole warpgroup's state in local memory.
    METHOD void read(const OwnKeys& keys, int chunk) {
        const int step = CHUNK_MMAS / 2 * chunk;
        load_16x16(bytes, keys.at(step));
        load_16x16(bytes + 4, keys.at(step + 1));
        if constexpr (LONG_CHUNKS) load_16x16(bytes + 8, keys.at(step + 2));
    }

    METHOD void widen() {
#pragma unroll
        for (int i = 0; i < 2 * CHUNK_MMAS; ++i)
            widen_fp8(pairs[i / 2 * 4 + i % 2], pairs[i / 2 * 4 + i % 2 + 2], bytes[i]);
        pin(pairs);
    }

    // Queries that are fp8 themselves need no widened keys. A long chunk is widened only when its turn comes.
    METHOD void start(const OwnKeys& keys) {
        if constexpr (FP8_QUERIES) return;
        read(keys, 0);
        if constexpr (LONG_CHUNKS) return;
        widen();
        read(keys, 1);
    }
};

struct QkWarpgroup : LazySoftmax {
    SharedStorage& shared;
    // If the next tile is there already, a tile's weights are held back until all or most of its wgmmas are issued.
    // The PV warpgroups then have the tensor cores during its softmax, when they would stand idle.
    bool holds_weights;
    int held_stage;

    METHOD void release_held_weights() { shared.weights_ready[held_stage].arrive_if(holds_weights); }

    // One chunk is widened while the tensor cores take the one before. Calls meanwhile(chunk) after issuing each.
    template <class Meanwhile>
    METHOD void multiply_widened(const OwnKeys& keys, u64 queries, Chunks chunks, Meanwhile meanwhile) {
        constexpr int CHUNKS_AFTER_RELEASE = LONG_CHUNKS ? 0 : HAS_SHORT_WAY ? 1 : 2;
#pragma unroll
        for (int chunk = 0; chunk < KEY_CHUNKS; ++chunk) {
            if (chunk >= 2) wgmma_wait<1>();
            if (chunk >= 1 || LONG_CHUNKS) {
                chunks.widen();
                if (chunk + 1 < KEY_CHUNKS) chunks.read(keys, chunk + 1);
            }
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < CHUNK_MMAS; ++k) {
                const int mma = chunk * CHUNK_MMAS + k;
                const u64 columns = queries + (mma / 4 * BLOCK_BYTES + mma % 4 * 32) / 16;
                if (mma == 0) wgmma_rs<false, false>(logits, chunks.pairs, columns);
                else wgmma_rs<false, true>(logits, chunks.pairs + 4 * k, columns);
            }
            wgmma_commit();
            meanwhile(chunk);
            if (chunk + 1 + CHUNKS_AFTER_RELEASE == KEY_CHUNKS) release_held_weights();
        }
    }

    // Queries that are fp8 themselves take the keys as they are.
    template <class Meanwhile>
    METHOD void multiply_in_fp8(const OwnKeys& keys, u64 queries, Meanwhile meanwhile) {
#pragma unroll
        for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
            if (chunk >= 2) wgmma_wait<1>();
            const int steps = min(WIDTH - 128 * chunk, 128) / 32;
            u32 bytes[16];
#pragma unroll
            for (int k = 0; k < steps; ++k) load_16x16(bytes + 4 * k, keys.at(4 * chunk + k));
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < steps; ++k) {
                const u64 columns = queries + (chunk * BLOCK_BYTES + k * 32) / 16;
                if (chunk == 0 && k == 0) wgmma_rs_fp8<false>(logits, bytes, columns);
                else wgmma_rs_fp8<true>(logits, bytes + 4 * k, columns);
            }
            wgmma_commit();
            meanwhile(chunk);
        }
        release_held_weights();
    }

    template <class Meanwhile>
    METHOD void multiply(const OwnKeys& keys, const Chunks& started, Meanwhile meanwhile) {
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES);
        if constexpr (FP8_QUERIES) multiply_in_fp8(keys, queries, meanwhile);
        else multiply_widened(keys, queries, started, meanwhile);
    }

    METHOD void start_logits(u32 step) {
        const int stage = step % STAGES;
        if (!holds_weights) shared.loaded[stage].wait(step / STAGES);
        const OwnKeys keys(shared.keys[stage]);
        Chunks chunks;
        chunks.start(keys);
        multiply(keys, chunks, [](int) {});
    }

    METHOD void wait_for_logits() {
        wgmma_wait();
        pin(logits);
    }

    METHOD void restore_shrunk_rows() {
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = __fmul_rn(logits[i], shared.shrunk_by[own_row(row_index(i))]);
    }

    METHOD void hold_or_release_weights(int stage, Turn next, int flags) {
        const bool has_next = __all_sync(ALL_LANES, shared.loaded[next.stage].has_ended(next.phase));
        holds_weights = has_next && !(flags & ENDS_SPLIT);
        held_stage = stage;
        shared.weights_ready[stage].arrive_if(!holds_weights);
    }

    // Leaves `step` after the split's last tile, and returns that tile.
    template <class MaskKeys>
    METHOD Tile run_split(u32& step, float factor, bool queries_fit, MaskKeys mask_keys) {
        for (;;) {
            const int stage = step % STAGES;
            start_logits(step);
            wait_for_logits();
            shared.described[stage].wait(step / STAGES);
            const Tile tile = shared.meta[stage].tile;
            scale_logits(factor);
            if (!queries_fit) restore_shrunk_rows();
            mask_keys(tile, stage);
            store_weights(tile, shared.meta[stage], shared_address(shared.weights[stage]), BLOCK_BYTES);
            hold_or_release_weights(stage, Turn::of(++step), tile.flags);
            count_weights();
            if (tile.flags & ENDS_SPLIT) return tile;
        }
    }

    // The vote tells the compiler that a warp agrees, so that it counts tiles in uniform registers.
    static METHOD bool in_any_thread(bool own) {
        const bool any = named_wait_any(QK_BARRIER, WARPGROUP, own);
        return LONG_CHUNKS ? __any_sync(ALL_LANES, any) : any;
    }

    // For a tile that starts its split, hides keys or moves a max.
    template <class MaskKeys>
    METHOD void weigh_with_care(int stage, float factor, bool queries_fit, MaskKeys mask_keys) {
        StageMeta& meta = shared.meta[stage];
        scale_logits(factor);
        if (!queries_fit) restore_shrunk_rows();
        mask_keys(meta.tile, stage);
        read_row_maxes();
        move_row_maxes(meta.tile.flags, meta);
        float tile_sums[OWN_ROWS];
        write_weights(shared_address(shared.weights[stage]), 1.0f, tile_sums);
        add_to_row_sums(tile_sums);
        fence_async_proxy();
    }

    // The inner loop is the short way. It takes the tiles that hide no key and move no max, which one barrier tells.
    // Any other tile leaves it, and gets its weights anew if need be.
    // This loop sets the block's pace, so it reads no `Tile`, and starts on the next keys before the barrier.
    // Ends on the split's last step.
    template <class MaskKeys>
    METHOD void run_split_lazily(u32& step, float factor, bool queries_fit, MaskKeys mask_keys) {
        // The next keys are read halfway through the exps, but in long chunks after them, or registers would spill.
        constexpr int PARTS_BEFORE_KEYS = LONG_CHUNKS ? 4 : 2;
        const OwnKeys keys = OwnKeys::kept(shared.keys[0]);
        Turn turn = Turn::of(step);
        int usual_left = __shfl_sync(ALL_LANES, queries_fit ? shared.usual_tiles[turn.stage] : 0, 0);
        const auto advance = [&] { held_stage = turn.stage, turn = turn.next(), --usual_left; };
        for (bool is_usual = false;; advance(), is_usual = usual_left > 0) {
            if (!holds_weights) shared.loaded[turn.stage].wait(turn.phase);
            Chunks chunks;
            chunks.start(keys.in_stage(turn.stage));
            for (;; advance()) {
                multiply(keys.in_stage(turn.stage), chunks, [&](int chunk) {
                    if (!LONG_CHUNKS && chunk == QUERY_CHUNKS - 1) read_row_maxes();
                });
                if constexpr (LONG_CHUNKS) {
                    if (!is_usual) {  // with one wait for both ways, the compiler spills
                        wait_for_logits();
                        break;
                    }
                    wgmma_wait<1>();  // frees a chunk's registers for the maxima
                    read_row_maxes();
                }
                wait_for_logits();
                if (!is_usual) break;
                const Turn next = turn.next();
                float tile_sums[OWN_ROWS];
#pragma unroll
                for (int part = 0; part < TILE_ROWS / 16; ++part) {
                    write_16_rows(part, shared_address(shared.weights[turn.stage]), factor, tile_sums);
                    if (part + 1 != PARTS_BEFORE_KEYS) continue;
                    const Turn ahead = usual_left == 1 ? turn : next;  // the last usual tile may have no next
                    shared.loaded[ahead.stage].wait(ahead.phase);
                    if constexpr (LONG_CHUNKS) fence_async_proxy();  // here, or it would wait for these keys too
                    chunks.start(keys.in_stage(ahead.stage));
                }
                const bool is_too_large = are_too_large(tile_sums);
                if constexpr (!LONG_CHUNKS) fence_async_proxy();
                if (in_any_thread(is_too_large | (usual_left == 1))) {
                    is_usual = !in_any_thread(is_too_large);
                    if (is_usual) add_to_row_sums(tile_sums);
                    break;
                }
                add_to_row_sums(tile_sums);
                holds_weights = true;
            }
            shared.described[turn.stage].wait(turn.phase);
            if (!is_usual) weigh_with_care(turn.stage, factor, queries_fit, mask_keys);
            const int flags = shared.meta[turn.stage].tile.flags;
            hold_or_release_weights(turn.stage, turn.next(), flags);
            if (__all_sync(ALL_LANES, flags & ENDS_SPLIT)) break;
        }
        step = turn.step();
    }

    // mask_keys(tile, stage) sets the logits of the keys that do not count to -inf.
    template <class MaskKeys>
    METHOD void run(MaskKeys mask_keys) {
        const Factors factors = factors_of(call);
        const float of_queries = query_factor(factors.of_logits), of_products = factors.of_logits / of_queries;
        bool queries_fit = true;
        for (u32 step = 0, splits = 0;; ++splits) {
            shared.described[step % STAGES].wait(step / STAGES);
            const Tile first = shared.meta[step % STAGES].tile;
            if (first.flags & NO_MORE_TILES) return shared.weights_ready[step % STAGES].arrive();
            if constexpr (HAS_SHORT_WAY) clear_row_maxes();
            if (!BATCH_INVARIANT || !(first.flags & KEEPS_QUERIES)) {
                queries_fit = stage_queries(call, shared.queries, first, of_queries, splits == 0);
                if (!queries_fit) stage_shrunk_queries(call, shared, first, of_queries);
            }
            softmax.start();
            if constexpr (HAS_SHORT_WAY) {
                run_split_lazily(step, of_products, queries_fit, mask_keys);
                StageMeta& last = shared.meta[step++ % STAGES];  // the PV warpgroups keep it until the factors come
                epilogue(Tile(last.tile), last, factors.of_values);
            } else {
                const Tile last = run_split(step, of_products, queries_fit, mask_keys);
                epilogue(last, shared.meta[held_stage], factors.of_values);
            }
            shared.factors_ready[splits % STAGES].arrive();
        }
    }
};
