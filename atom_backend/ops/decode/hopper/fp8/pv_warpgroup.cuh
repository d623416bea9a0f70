// Each of the two PV warpgroups widens half of the latent in registers, and accumulates O += P V.
//
// A thread takes neighbouring columns, two for each wgmma, so that its outputs leave in whole vectors.

#include "ops/decode/hopper/fp8/queries.cuh"
#include "kernels/mla/accumulator.cuh"
#include "kernels/mla/carried_sums.cuh"
#include "kernels/mla/online_softmax.cuh"

constexpr int OWN_COLUMNS = LATENT / 64, MMAS = OWN_COLUMNS / 2, WORDS = OWN_COLUMNS / 4;
constexpr int DEPTH = TILE_ROWS == 64 ? 1 : 2;  // pairs of wgmmas in flight, off the short way

template <int COUNT>
struct alignas(4 * COUNT) Words {
    u32 words[COUNT];
};

using Carried = CarriedSums<MMAS, TILE_ROWS / 2>;

struct PvWarpgroup : PvAccumulator<MMAS, TILE_ROWS / 2> {
    const Call& call;
    SharedStorage& shared;
    u32 value_offsets[4];  // in a stage, of this thread's four of the first 16 keys
    u32 warp;

    static METHOD int first_column() { return threadIdx.x % (2 * WARPGROUP) / 4 * OWN_COLUMNS; }

    METHOD void find_offsets() {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            value_offsets[i] = key_offset(key_in_place(2 * (threadIdx.x % 4) + i / 2 * 8 + i % 2), first_column());
        if constexpr (HAS_SHORT_WAY) {  // or the compiler works them out anew for each tile, while tensor cores wait
            value_offsets[0] = __shfl_sync(ALL_LANES, value_offsets[0], threadIdx.x % 32);
            warp = __shfl_sync(ALL_LANES, u32(warp_in_group()), 0);
#pragma unroll
            for (int i = 1; i < 4; ++i) value_offsets[i] = __shfl_sync(ALL_LANES, value_offsets[i], threadIdx.x % 32);
        }
    }

    // This thread's four of the k-th 16 keys.
    METHOD void read_values(Words<WORDS> (&values)[4], int stage, int k) const {
        const char* group = shared.keys[stage] + 16 * k * WIDTH;
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = *reinterpret_cast<const Words<WORDS>*>(group + value_offsets[i]);
    }

    // The bytes of one wgmma's two columns, for the first or the last two of four keys.
    static METHOD u32 two_columns(const Words<WORDS> (&values)[4], int mma, int half) {
        const u32 one = values[2 * half].words[mma / 2], next = values[2 * half + 1].words[mma / 2];
        return __byte_perm(one, next, mma % 2 ? 0x7362 : 0x5140);
    }

    static METHOD void widen(u32 (&pairs)[4], const Words<WORDS> (&values)[4], int mma) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
            widen_fp8(pairs[2 * half], pairs[2 * half + 1], two_columns(values, mma, half));
    }

    // Returns the tile's flags.
    METHOD int add_tile(Turn turn, Carried& carried) {
        const int stage = turn.stage;
        shared.weights_ready[stage].wait(turn.phase);
        const int flags = shared.meta[stage].tile.flags;
        if (flags & NO_MORE_TILES) return flags;
        carried.before_tile(acc, shared.meta[stage]);
        const u64 weights = operand(shared_address(shared.weights[stage]), BLOCK_BYTES);
        Words<WORDS> values[4];
        read_values(values, stage, 0);
        decay(shared.meta[stage]);
        pin_acc();
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16 * MMAS / 2; ++step) {
            const int k = 2 * step / MMAS, mma = 2 * step % MMAS;
            if (step >= DEPTH) wgmma_wait<DEPTH - 1>();
            u32 first[4], second[4];
            widen(first, values, mma);
            widen(second, values, mma + 1);
            pin(first);
            pin(second);
            if (mma + 2 == MMAS && k + 1 < TILE_KEYS / 16) read_values(values, stage, k + 1);
            wgmma_fence();
            wgmma_rs<false, true>(acc[mma], first, weights + 2 * k);
            wgmma_rs<false, true>(acc[mma + 1], second, weights + 2 * k);
            wgmma_commit();
        }
        wgmma_wait();
        pin_acc();
        return flags;
    }

    // The short way's. The first values are read before the weights come, and later ones a step early.
    // Two pairs of wgmmas are in flight, so that they take little longer than the QK warpgroup's softmax.
    METHOD int add_tile_promptly(Turn turn, Carried& carried) {
        StageMeta& meta = shared.meta[turn.stage];
        shared.described[turn.stage].wait(turn.phase);
        const int flags = meta.tile.flags;
        if (flags & NO_MORE_TILES) return flags;
        shared.loaded[turn.stage].wait(turn.phase);
        const u64 weights = operand(shared_address(shared.weights[turn.stage]), BLOCK_BYTES);
        Words<WORDS> values[4];
        u32 columns[2 * MMAS];
        read_values(values, turn.stage, 0);
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16 * MMAS / 2; ++step) {
            const int k = 2 * step / MMAS, mma = 2 * step % MMAS;
            if (mma == 0) {
#pragma unroll
                for (int i = 0; i < 2 * MMAS; ++i) columns[i] = two_columns(values, i / 2, i % 2);
                pin(columns);
                if (k + 1 < TILE_KEYS / 16) read_values(values, turn.stage, k + 1);
            }
            if (step >= 2) wgmma_wait<1>();
            u32 pairs[8];
#pragma unroll
            for (int i = 0; i < 4; ++i) widen_fp8(pairs[2 * i], pairs[2 * i + 1], columns[2 * mma + i]);
            pin(pairs);
            if (step == 0) {
                shared.weights_ready[turn.stage].wait(turn.phase);
                carried.before_tile(acc, meta);
                decay_if(__builtin_expect(meta.has_decay[warp], 0), meta);
                pin_acc();
            }
            wgmma_fence();
            wgmma_rs<false, true>(acc[mma], pairs, weights + 2 * k);
            wgmma_rs<false, true>(acc[mma + 1], pairs + 4, weights + 2 * k);
            wgmma_commit();
        }
        wgmma_wait();
        pin_acc();
        return flags;
    }

    template <bool AS_BFLOAT16>
    METHOD void write_rows(const StageMeta& meta, const float (&factors)[OWN_ROWS]) {
#pragma unroll
        for (int row = 0; row < OWN_ROWS; ++row) {
            const int element = row / 2 * 4 + row % 2;
            u32 pairs[MMAS];
#pragma unroll
            for (int i = 0; i < MMAS; ++i)
                pairs[i] = pack_pair<AS_BFLOAT16>(acc[i][element] * factors[row], acc[i][element + 2] * factors[row]);
            if (Element* out = meta.out[own_row(row)]) store_words(out + first_column(), pairs);
        }
    }

    METHOD void epilogue(StageMeta& meta, u32 split) {
        shared.factors_ready[split % STAGES].wait(split / STAGES);
        float factors[OWN_ROWS];
        read_own_rows(factors, meta.factor);
        if (const int slot = meta.tile.slot; !BATCH_INVARIANT && slot < 0) {
            write_rows<BFLOAT16>(meta, factors);
        } else {
            fit_to_float16(call, factors, meta, slot, shared.warp_largest[split % STAGES]);
            write_rows<false>(meta, factors);
        }
    }

    METHOD void help_with_first_queries() {
        const float factor = query_factor(factors_of(call).of_logits);
        shared.described[0].wait(0);
        const Tile first = shared.meta[0].tile;
        if (__all_sync(ALL_LANES, first.flags & NO_MORE_TILES)) return;
        help_stage_queries(call, shared.queries, first, factor, threadIdx.x / WARPGROUP % 2);
    }

    template <class Combine = NoInlineCombine>
    METHOD void run() {
        if constexpr (PV_STAGES_QUERIES) help_with_first_queries();
        for (u32 step = 0, splits = 0;; ++splits) {
            find_offsets();  // anew, since the epilogue needs their registers
            clear();
            float sums[MMAS * TILE_ROWS / 2];
            Carried carried{sums};
            for (;; ++step) {
                const Turn turn = Turn::of(step);
                const int flags = HAS_SHORT_WAY ? add_tile_promptly(turn, carried) : add_tile(turn, carried);
                if (flags & NO_MORE_TILES) return;
                if (flags & ENDS_SPLIT) break;
                shared.empty[turn.stage].arrive();
            }
            carried.add_to(acc);
            const Combine combine{shared.meta[step % STAGES].tile};
            epilogue(shared.meta[step % STAGES], splits);  // the last tile keeps its stage for the metadata
            shared.empty[step++ % STAGES].arrive();
            combine.run(call);
        }
    }
};
