// Each of the two PV warpgroups widens half of the latent in registers, and accumulates O += P V.
//
// A thread takes neighbouring columns, two for each wgmma, so that its outputs leave in whole vectors.

#include "ops/decode/hopper/fp8/shared_storage.cuh"
#include "kernels/mla/accumulator.cuh"
#include "kernels/mla/carried_sums.cuh"

constexpr int OWN_COLUMNS = LATENT / 64, MMAS = OWN_COLUMNS / 2, WORDS = OWN_COLUMNS / 4;
constexpr int DEPTH = TILE_ROWS == 64 ? 1 : 2;  // pairs of wgmmas in flight, as far as registers allow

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

    // Two columns of four keys become the operand of one wgmma.
    static METHOD void widen(u32 (&pairs)[4], const Words<WORDS> (&values)[4], int mma) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const u32 one = values[i].words[mma / 2], next = values[i + 1].words[mma / 2];
            widen_fp8(pairs[i], pairs[i + 1], __byte_perm(one, next, mma % 2 ? 0x7362 : 0x5140));
        }
    }

    // On the short way, `run` has read the first values, and has applied any decay unless sums are carried.
    METHOD void add_tile(int stage, Words<WORDS> (&values)[4]) {
        const u64 weights = operand(shared_address(shared.weights[stage]), BLOCK_BYTES);
        if (!HAS_SHORT_WAY) read_values(values, stage, 0);
        if (!HAS_SHORT_WAY || Carried::NEEDED) decay(shared.meta[stage]);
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

    template <class Combine = NoInlineCombine>
    METHOD void run() {
        find_offsets();
        for (u32 step = 0, splits = 0;; ++splits) {
            clear();
            float sums[MMAS * TILE_ROWS / 2];
            Carried carried{sums};
            for (;; ++step) {
                const int stage = step % STAGES;
                shared.weights_ready[stage].wait(step / STAGES);
                const int flags = shared.meta[stage].tile.flags;
                Words<WORDS> values[4];
                if constexpr (HAS_SHORT_WAY) {  // one branch for all that is rare, after all the reads
                    const bool has_decay = shared.meta[stage].has_decay[warp];
                    read_values(values, stage, 0);
                    if (__builtin_expect(has_decay | (flags & NO_MORE_TILES), 0)) {
                        if (flags & NO_MORE_TILES) return;
                        if (!Carried::NEEDED) decay(shared.meta[stage]);
                    }
                } else if (flags & NO_MORE_TILES) {
                    return;
                }
                carried.before_tile(acc, shared.meta[stage]);
                add_tile(stage, values);
                if (flags & ENDS_SPLIT) break;
                shared.empty[stage].arrive();
            }
            carried.add_to(acc);
            const Combine combine{shared.meta[step % STAGES].tile};
            epilogue(shared.meta[step % STAGES], splits);  // the last tile keeps its stage for the metadata
            shared.empty[step++ % STAGES].arrive();
            combine.run(call);
        }
    }
};
