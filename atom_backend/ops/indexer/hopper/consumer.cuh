// A consumer warpgroup: multiplies a page's 64 keys (rows) by its tokens' heads (columns), and sums over the heads.
//
// The four lanes of a quad hold the same two rows. The columns are ordered so that each lane gets a run of SLOTS
// consecutive (token, head) pairs: from four tokens on, whole tokens, whose sums need no shuffle. Every variant adds a
// token's heads in one order, four chains and then (a + b) + (c + d), so a score's bits do not depend on the variant.

#include "ops/indexer/hopper/instructions.cuh"
#include "ops/indexer/hopper/schedule.cuh"

constexpr int SLOTS = COLUMNS / 4, CHAIN = HEADS / 4;
constexpr int LANE_TOKENS = (TOKENS + 3) / 4;                     // whose scores a lane has in the end
constexpr int WGMMA_COLUMNS = 128;
constexpr int CHUNK = COLUMNS < WGMMA_COLUMNS ? COLUMNS : WGMMA_COLUMNS, CHUNKS = COLUMNS / CHUNK;

// Unlike fmaxf, this keeps NaN.
DEVICE float relu(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

struct Consumer {
    const Params& params;
    SharedStorage& shared;
    const int index;
    float weights[SLOTS];

    METHOD int quad_lane() const { return threadIdx.x % 4; }
    METHOD int first_key() const { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }  // and 8 further
    METHOD int first_own_token() const { return quad_lane() * SLOTS / HEADS; }
    METHOD int first_own_head() const { return quad_lane() * SLOTS % HEADS; }

    // Where the slab's `row` lies in `q` and `weights`.
    METHOD int source_of(int row) const {
        if (!params.q_rows) return params.first_token + row;
        return min(max(params.q_rows[params.first_token + min(row, params.rows - 1)], 0), params.q_height - 1);
    }

    // `tokens` of them exist, from the slab's `row` on. The others get zeros.
    METHOD void load_tokens(int row, int tokens) {
        named_wait(QUERIES_BARRIER + index, WARPGROUP);  // the last tile's wgmmas have ended
#pragma unroll 1
        for (int column = threadIdx.x % WARPGROUP / 8; column < COLUMNS; column += WARPGROUP / 8) {
            const int pair = column % 8 / 2 * SLOTS + column / 8 * 2 + column % 2, token = pair / HEADS;
            const char* heads = params.q + source_of(row + token) * params.q_token_stride;
            const char* from = heads + pair % HEADS * params.q_head_stride;
            const u32 to = column / 8 * BLOCK_BYTES + swizzled_offset(column % 8, threadIdx.x % 8);
            const bool exists = token < tokens;
            copy_vector(shared_address(shared.queries[index]) + to, exists ? from + threadIdx.x % 8 * 16 : params.q, exists);
        }
        const float* own;
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            const int token = first_own_token() + slot / HEADS;
            if (slot % HEADS == 0) own = params.weights + source_of(row + token) * params.weight_stride;
            weights[slot] = token < tokens ? own[first_own_head() + slot % HEADS] : 0;
        }
        wait_for_copies();
        fence_async_proxy();
        named_wait(QUERIES_BARRIER + index, WARPGROUP);
    }

    METHOD void start_products(float (&logits)[CHUNK / 2], int stage, int chunk) {
        const u64 keys = operand(shared_address(shared.codes[stage]), BLOCK_BYTES);
        const u64 queries = operand(shared_address(shared.queries[index]), BLOCK_BYTES) + chunk * CHUNK * HEAD_DIM / 16;
        wgmma_fence();
        wgmma_ss_fp8<false>(logits, keys, queries);
#pragma unroll
        for (int step = 1; step < 4; ++step) wgmma_ss_fp8<true>(logits, keys + 2 * step, queries + 2 * step);
        wgmma_commit();
    }

    METHOD void add_heads(float (&chains)[2][TOKENS], const float (&logits)[CHUNK / 2], int chunk) const {
#pragma unroll
        for (int i = 0; i < CHUNK / 2; ++i) {
            const int slot = chunk * CHUNK / 4 + i / 4 * 2 + i % 2;
            float& sum = chains[i / 2 % 2][slot / CHAIN];
            sum = slot % CHAIN ? fmaf(weights[slot], relu(logits[i]), sum) : __fmul_rn(weights[slot], relu(logits[i]));
        }
    }

    static METHOD float total(const float (&chains)[TOKENS], int token) {
        const auto with_lane = [](float sum, int other) { return sum + __shfl_xor_sync(ALL_LANES, sum, other); };
        if constexpr (TOKENS == 1) return with_lane(with_lane(chains[0], 1), 2);
        else if constexpr (TOKENS == 2) return with_lane(chains[0] + chains[1], 1);
        else return (chains[4 * token] + chains[4 * token + 1]) + (chains[4 * token + 2] + chains[4 * token + 3]);
    }

    // `to` is the place of this lane's first score. It stores those of `tokens` tokens, if `keys` reaches their key.
    METHOD void score_page(Stage stage, float* to, int tokens, int keys) {
        float chains[2][TOKENS], logits[CHUNK / 2], scales[2];
        bool is_stored;
        shared.full[stage.index].wait(stage.phase);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            start_products(logits, stage.index, chunk);
            if (chunk + 1 < CHUNKS) {
                wgmma_wait();
            } else {
                scales[0] = shared.scales[stage.index][first_key()], scales[1] = shared.scales[stage.index][first_key() + 8];
                is_stored = shared.is_stored[stage.index];
                wgmma_wait();
                __syncwarp();
                shared.empty[stage.index].arrive_if(threadIdx.x % 32 == 0);
            }
            pin(logits);
            add_heads(chains, logits, chunk);
            if (chunk + 1 < CHUNKS) {  // or the compiler would keep these logits, and find other registers for the next
                constexpr int BEGUN = (CHUNK / 4 + CHAIN - 1) / CHAIN;
#pragma unroll
                for (int i = 0; i < BEGUN; ++i)
                    asm volatile("" : "+f"(chains[0][chunk * CHUNK / 4 / CHAIN + i]), "+f"(chains[1][chunk * CHUNK / 4 / CHAIN + i]));
            }
        }
#pragma unroll
        for (int token = 0; token < LANE_TOKENS; ++token)
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float score = total(chains[half], token) * scales[half];
                if (token < tokens && 8 * half < keys)
                    to[token * params.score_stride + 8 * half] = is_stored ? score : negative_infinity();
            }
    }

    METHOD void run(Share share) {
        constexpr int STEP = SHARES_PAGES ? 1 : CONSUMERS;
        const int tile_token = SHARES_PAGES ? index * TOKENS : 0;
        int passed = SHARES_PAGES ? 0 : index;  // of the coming pages, which are other consumers'
        Stage stage = {passed, 0};
        for (Work work; share.next(params, work);) {
            const int row = work.tile.first_row + tile_token, tokens = work.tile.tokens - tile_token;
            load_tokens(row, tokens);
            const int own_tokens = first_own_head() == 0 ? tokens - first_own_token() : 0;
            const int keys = work.tile.keys - first_key();
            float* scores = params.scores + (row + first_own_token()) * params.score_stride + first_key();
            int page = work.first_page + passed;
#pragma unroll 1
            for (; page < work.end_page; page += STEP, stage.advance(STEP))
                score_page(stage, scores + page * PAGE_KEYS, own_tokens, keys - page * PAGE_KEYS);
            passed = page - work.end_page;
        }
    }
};
