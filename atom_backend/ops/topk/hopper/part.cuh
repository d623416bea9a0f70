// The columns of a row that one block of a cluster holds for the binned method, and their way into shared memory.

#include "ops/topk/hopper/binned.cuh"

// Scores pass through shared memory, so that loads are coalesced and yet a thread's are consecutive. Columns outside
// the window become NaN.
struct Part {
    int begin, size;
    int quads;  // for each thread

    METHOD Part(const Row& row, int part, int parts) {
        size = 32 * (u32(row.end + 32 * parts - 1) / u32(32 * parts));
        begin = part * size;
        quads = quads_for(size);
        if (quads == 6) quads = 7;  // see `staged`
    }

    METHOD int first_own() const { return 4 * quads * threadIdx.x; }

    // Threads that read at an odd stride meet in no bank, and with this swizzle nor do those at a power of two.
    METHOD float4* staged(int quad) const {
        float4* memory = reinterpret_cast<float4*>(shared().chunks);
        return memory + (quad ^ (quad >> 3 & (quads % 2 ? 0 : 7)));
    }

    METHOD void start_copies(const Row& row) const {
        const int low = max(row.head - begin, 0), high = min(row.end - begin, size);
        float4* to = staged(threadIdx.x);
#pragma unroll 1
        for (int column = 4 * threadIdx.x; column < 4 * THREADS * quads; column += 4 * THREADS, to += THREADS) {
            const Score* from = row.columns + begin + column;
            if (low <= column && column + 4 <= high) {
                start_small_copy(to, from);
            } else if (column >= high) {
                *to = {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
            } else {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    if (low <= column + i && column + i < high) start_word_copy(&to->x + i, from + i);
                    else (&to->x)[i] = not_a_number();
                }
            }
        }
    }
};
