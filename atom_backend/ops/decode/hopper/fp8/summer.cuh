// Each of the two summers widens half of the latent in registers, and adds up the weighted values.
//
// A thread takes neighbouring columns, two for each product, so that its sums leave in whole vectors.

#include "ops/decode/hopper/fp8/stages.cuh"
#include "kernels/mla/sums.cuh"

constexpr int OWN_COLUMNS = LATENT / 64, PRODUCTS = OWN_COLUMNS / 2, WORDS = OWN_COLUMNS / 4;
constexpr int DEPTH = TILE_ROWS == 64 ? 1 : 2;  // pairs of products in flight, as far as registers allow

template <int COUNT>
struct alignas(4 * COUNT) Words {
    u32 words[COUNT];
};

struct Summer : Sums<PRODUCTS, TILE_ROWS / 2> {
    const Call& call;
    Shared& shared;

    static METHOD int first_column() { return threadIdx.x % (2 * WARPGROUP) / 4 * OWN_COLUMNS; }

    // This thread's four of the k-th 16 keys.
    METHOD void read_values(Words<WORDS> (&values)[4], int stage, int k) const {
        const char* first = shared.keys[stage] + 2 * (threadIdx.x % 4) * ROW_BYTES + first_column();
#pragma unroll
        for (int i = 0; i < 4; ++i)
            values[i] = *reinterpret_cast<const Words<WORDS>*>(first + (16 * k + i / 2 * 8 + i % 2) * ROW_BYTES);
    }

    // Two columns of four keys become the operand of one product.
    static METHOD void widen(u32 (&pairs)[4], const Words<WORDS> (&values)[4], int product) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const u32 one = values[i].words[product / 2], next = values[i + 1].words[product / 2];
            widen_fp8(pairs[i], pairs[i + 1], __byte_perm(one, next, product % 2 ? 0x7362 : 0x5140));
        }
    }

    METHOD void add_tile(int stage) {
        const u64 weights = operand(shared_address(shared.weights[stage]), BLOCK_BYTES);
        Words<WORDS> values[4];
        read_values(values, stage, 0);
        decay(shared.notes[stage]);
        pin_sums();
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16 * PRODUCTS / 2; ++step) {
            const int k = 2 * step / PRODUCTS, product = 2 * step % PRODUCTS;
            if (step >= DEPTH) wait_for_products<DEPTH - 1>();
            u32 first[4], second[4];
            widen(first, values, product);
            widen(second, values, product + 1);
            pin(first);
            pin(second);
            if (product + 2 == PRODUCTS && k + 1 < TILE_KEYS / 16) read_values(values, stage, k + 1);
            begin_products();
            product_from_registers<false, true>(sums[product], first, weights + 2 * k);
            product_from_registers<false, true>(sums[product + 1], second, weights + 2 * k);
            commit_products();
        }
        wait_for_products();
        pin_sums();
    }

    template <bool AS_BFLOAT16>
    METHOD void write_rows(const StageNotes& notes, const float (&factors)[OWN_ROWS]) {
#pragma unroll
        for (int row = 0; row < OWN_ROWS; ++row) {
            const int element = row / 2 * 4 + row % 2;
            u32 pairs[PRODUCTS];
#pragma unroll
            for (int i = 0; i < PRODUCTS; ++i)
                pairs[i] = pack_pair<AS_BFLOAT16>(sums[i][element] * factors[row], sums[i][element + 2] * factors[row]);
            if (Element* out = notes.out[own_row(row)]) store_words(out + first_column(), pairs);
        }
    }

    METHOD void end_run(StageNotes& notes, u32 run) {
        shared.factors_ready[run % STAGES].wait(run / STAGES);
        float factors[OWN_ROWS];
        read_own_rows(factors, notes.factor);
        if (const int slot = notes.tile.slot; !BATCH_INVARIANT && slot < 0) {
            write_rows<BFLOAT16>(notes, factors);
        } else {
            fit_to_float16(call, factors, notes, slot, shared.warp_largest[run % STAGES]);
            write_rows<false>(notes, factors);
        }
    }

    METHOD void run() {
        for (u32 step = 0, runs = 0;; ++runs) {
            clear();
            for (;; ++step) {
                const int stage = step % STAGES;
                shared.weights_ready[stage].wait(step / STAGES);
                const int flags = shared.notes[stage].tile.flags;
                if (flags & NO_MORE_TILES) return;
                add_tile(stage);
                if (flags & ENDS_RUN) break;
                shared.empty[stage].arrive();
            }
            const Folder folder{shared.notes[step % STAGES].tile};
            end_run(shared.notes[step % STAGES], runs);  // the last tile keeps its stage for the notes
            shared.empty[step++ % STAGES].arrive();
            folder.run(call);
        }
    }
};
