// Keeps the page table's entries for a block's picks in shared memory, so that the lookups at the end wait for nothing.

#include "ops/topk/hopper/row.cuh"

struct StagedPages {
    int first_page, shift;
    bool serves;  // the row has no table, or the entries are on their way

    // For picks at the positions [begin, end). `wait_for_copies` and a barrier must come before `write`.
    METHOD void stage(const Params& params, const Row& row, int begin, int end) {
        shift = highest_bit(params.page_size);
        first_page = begin >> shift;
        const int count = begin < end ? ((end - 1) >> shift) + 1 - first_page : 0, page = threadIdx.x;
        serves = !row.pages || (params.page_size == 1 << shift && count <= THREADS);
        if (!row.pages || params.page_size != 1 << shift) return;
        const int* entries = row.pages + first_page * params.table_step;
        if (serves && page < count) start_word_copy(shared().pages + page, entries + page * params.table_step);
        if (!serves && 32 * page < count) prefetch_line(entries + 32 * page * params.table_step);
    }

    METHOD u32 slot_of(const Params& params, const Row& row, int position) const {
        const int page = position >> shift, move = row.pages ? shared().pages[page - first_page] - page : 0;
        return position + move * params.page_size + row.offset;
    }

    // Writes a list of all the row's k picks, in vectors if it can.
    METHOD void write_row(const Params& params, const Row& row, int index) const {
        int* out = params.out + index * params.out_stride;
        const bool in_vectors = params.out_step == 1 && (reinterpret_cast<u64>(out) | 4 * params.k) % 16 == 0;
        if (__builtin_expect(!in_vectors || !serves || params.raw_out, false)) {
            return write(params, row, index, 0, params.k);
        }
        let_next_kernel_start();
        const auto slot = [&](u32 position) { return slot_of(params, row, position); };
#pragma unroll 1
        for (int place = 4 * threadIdx.x; place < params.k; place += 4 * THREADS) {
            const uint4 four = *reinterpret_cast<const uint4*>(shared().positions + place);
            store_vector(out + place, {slot(four.x), slot(four.y), slot(four.z), slot(four.w)});
        }
    }

    // Writes the list's first `count` positions to the row's outputs, from `first_place` on.
    METHOD void write(const Params& params, const Row& row, int index, int first_place, int count) const {
        constexpr int BATCH = 4;
        const SharedStorage& memory = shared();
        int* out = params.out + index * params.out_stride + first_place * params.out_step;
        let_next_kernel_start();
        if (serves) {
#pragma unroll 1
            for (int place = threadIdx.x; place < count; place += THREADS) {
                out[place * params.out_step] = slot_of(params, row, memory.positions[place]);
            }
        } else {
#pragma unroll 1
            for (int first = threadIdx.x; first < count; first += BATCH * THREADS) {
                int positions[BATCH], moves[BATCH];
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    positions[i] = memory.positions[min(first + i * THREADS, count - 1)];
                    const bool shifts = params.page_size == 1 << shift;
                    const int page = shifts ? positions[i] >> shift : positions[i] / params.page_size;
                    moves[i] = __ldg(row.pages + page * params.table_step) - page;
                }
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    const int slot = positions[i] + moves[i] * params.page_size + row.offset;
                    if (first + i * THREADS < count) out[(first + i * THREADS) * params.out_step] = slot;
                }
            }
        }
        if (params.raw_out) {
            int* raw_out = params.raw_out + index * params.raw_stride + first_place * params.raw_step;
#pragma unroll 1
            for (int place = threadIdx.x; place < count; place += THREADS) {
                raw_out[place * params.raw_step] = memory.positions[place];
            }
        }
    }
};
