// Each of the two PV warpgroups accumulates O += P V for half of the latent, and writes it out when a split ends.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/accumulator.cuh"
#include "kernels/mla/carried_sums.cuh"

constexpr int OWN_CHUNKS = LATENT_CHUNKS / 2, PART_CHUNKS = OWN_CHUNKS / 2;  // half of each part
constexpr int MMA_CHUNKS = WIDE ? PART_CHUNKS : 1;
constexpr int MMAS = OWN_CHUNKS / MMA_CHUNKS;
constexpr int ACC_SIZE = MMA_CHUNKS * TILE_ROWS / 2;  // that one thread holds of each
constexpr bool READS_DECAY_EARLY = LAZY_MAX || THIRD_BACK;  // beside the flags, since the tensor cores wait for both

struct PvWarpgroup : PvAccumulator<MMAS, ACC_SIZE> {
    const Call& call;
    SharedStorage& shared;
    const int half;
    u32 tiles_held;  // without THIRD_BACK, the phases of `logits_issued`
    Cursor at;

    // Here `chunk` counts this warpgroup's own.
    static METHOD constexpr int part_of(int chunk) { return chunk / PART_CHUNKS; }
    METHOD int place_in_part(int chunk) const { return half * PART_CHUNKS + chunk % PART_CHUNKS; }
    METHOD char* values_of(Buffers in, int chunk) const {
        return shared.keys_in(in, part_of(chunk)) + place_in_part(chunk) * BLOCK_BYTES;
    }

    METHOD void multiply(Buffers in, int part) {
        const u64 weights = operand(shared.address_in(in, BACK) + WEIGHTS_OFFSET, group_bytes(BACK));
        const u64 values =
            transposed_operand(shared_address(values_of(in, part * PART_CHUNKS)), BLOCK_BYTES, group_bytes(part));
#pragma unroll
        for (int k = 0; k < TILE_KEYS / 16; ++k)
#pragma unroll
            for (int i = 0; i < MMAS / 2; ++i) {
                const u64 of_values = values + (2 * k * group_bytes(part) + i * BLOCK_BYTES) / 16;
                const u64 of_weights = weights + 2 * k;
                auto& into = acc[part * MMAS / 2 + i];
                if constexpr (WIDE) wgmma_ss<BFLOAT16, TRANSPOSED_SECOND, true>(into, of_weights, of_values);
                else wgmma_ss<BFLOAT16, TRANSPOSED_FIRST, true>(into, of_values, of_weights);
            }
        wgmma_commit();
    }

    METHOD void wait_for_next_logits() {
        if constexpr (THIRD_BACK) shared.logits_issued[(at.tiles + 1) % STAGES].wait((at.tiles + 1) / STAGES);
        else shared.logits_issued[0].wait(tiles_held++);
    }

    // A split's last tile keeps its stage for `epilogue`. With HOLDS_BACK, the back waits until the next tile's logits
    // are issued, so that it fills the tensor cores during that tile's softmax. Tiles in one band are mostly taken
    // narrow, so their softmax is too short to repay that, and their buffers are needed sooner.
    METHOD void add_tile(Buffers in, bool is_last, bool is_in_one_band) {
        pin_acc();
        wgmma_fence();
        multiply(in, FRONT);
        if constexpr (HOLDS_BACK) {
            wgmma_wait();
            if (!is_last) shared.release(in, FRONT);
            if (!is_last && !is_in_one_band) wait_for_next_logits();
            else if (!is_last) ++tiles_held;
            pin_acc();
            wgmma_fence();
            multiply(in, BACK);
        } else {
            multiply(in, BACK);
            wgmma_wait<1>();
            if (!is_last) shared.release(in, FRONT);
        }
        wgmma_wait();
        if (!is_last) shared.release(in, BACK);
        pin_acc();
    }

    template <bool AS_BFLOAT16>
    METHOD void stage_chunk(Buffers in, int chunk, const float (&factors)[OWN_ROWS]) {
        float* own = acc[chunk / MMA_CHUNKS] + chunk % MMA_CHUNKS * (TILE_ROWS / 2);
#pragma unroll
        for (int i = 0; i < TILE_ROWS / 2; ++i) own[i] *= factors[row_index(i)];
        const u32 to = shared_address(values_of(in, chunk));
        if constexpr (WIDE) store_64_columns<AS_BFLOAT16>(to, group_bytes(part_of(chunk)), own);
        else store_transposed<AS_BFLOAT16, TILE_ROWS>(to, group_bytes(part_of(chunk)), own);
    }

    // Each warp takes a quarter of the rows, four at a time.
    METHOD void write_chunk(Buffers in, int chunk) {
        const int vector = threadIdx.x % 8;
        const int column = 64 * (first_chunk(part_of(chunk)) + place_in_part(chunk)) + 8 * vector;
#pragma unroll
        for (int pass = 0; pass < TILE_ROWS / 16; ++pass) {
            const int row = TILE_ROWS / 4 * warp_in_group() + 4 * pass + threadIdx.x / 8 % 4;
            const char* block = values_of(in, chunk) + row / 8 * group_bytes(part_of(chunk));
            const uint4 value = *reinterpret_cast<const uint4*>(block + swizzled_offset(row % 8, vector));
            if (Element* out = shared.meta[in.stage].out[row]) store_vector(out + column, value);
        }
    }

    // The rows pass through the stage's spent values, so that they leave in whole lines.
    template <bool AS_BFLOAT16>
    METHOD void write_rows(Buffers in, const float (&factors)[OWN_ROWS]) {
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk) {
            stage_chunk<AS_BFLOAT16>(in, chunk, factors);
            if constexpr (WIDE) {  // a warp writes the rows that it holds, and can start at once
                __syncwarp();
                write_chunk(in, chunk);
            }
        }
        if constexpr (!WIDE) {
            named_wait(PV_BARRIER, 2 * WARPGROUP);
#pragma unroll
            for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk) write_chunk(in, chunk);
        }
    }

    METHOD void epilogue(Buffers in, u32 split) {
        shared.factors_ready[split % STAGES].wait(split / STAGES);
        float factors[OWN_ROWS];
        read_own_rows(factors, shared.meta[in.stage].factor);
        // Either way the PV warpgroups synchronise first, so that no warp still reads what another overwrites.
        if (const int slot = shared.meta[in.stage].tile.slot; !BATCH_INVARIANT && slot < 0) {
            named_wait(PV_BARRIER, 2 * WARPGROUP);
            write_rows<BFLOAT16>(in, factors);
        } else {
            fit_to_float16(call, factors, shared.meta[in.stage], slot, shared.warp_largest[split % STAGES]);
            write_rows<false>(in, factors);
        }
        fence_async_proxy();
        shared.release(in, FRONT);
        shared.release(in, BACK);
    }

    template <class Combine = NoInlineCombine>
    METHOD void run() {
        for (u32 splits = 0;; ++splits) {
            if constexpr (FRONT_IN_REGISTERS) at.pass_queries();
            clear();
            float sums[MMAS * ACC_SIZE];
            CarriedSums<MMAS, ACC_SIZE> carried{sums};
            for (int flags = 0; !(flags & ENDS_SPLIT); at.advance()) {
                const Buffers in = at.buffers();
                const int stage = in.stage;
                shared.weights_ready[stage].wait(at.phase(FRONT));
                flags = shared.meta[stage].tile.flags;
                const volatile int* by_warp = shared.meta[stage].has_decay;
                const bool has_decay = READS_DECAY_EARLY && by_warp[warp_in_group()];
                if (flags & NO_MORE_TILES) return;
                carried.before_tile(acc, shared.meta[stage]);
                if constexpr (READS_DECAY_EARLY) decay_if(has_decay, shared.meta[stage]);
                else decay(shared.meta[stage]);
                add_tile(in, flags & ENDS_SPLIT, BUNDLED && flags & IN_ONE_BAND);
            }
            carried.add_to(acc);
            const Buffers last = at.previous().buffers();
            const Combine combine{shared.meta[last.stage].tile};
            epilogue(last, splits);
            combine.run(call);
        }
    }
};
