// The producer warp: copies the pages of the block's share into the stages, by TMA.

#include "ops/indexer/hopper/schedule.cuh"

DEVICE void copy_page(const Params& params, SharedStorage& shared, int stage, int page) {
    const bool is_stored = u32(page) < u32(params.pages);
    shared.is_stored[stage] = is_stored;
    shared.full[stage].arrive_expecting(is_stored ? CODE_BYTES + SCALE_BYTES : 0);
    if (!is_stored) return;
    const u32 landed = shared_address(&shared.full[stage]);
    const u64 policy = SHARES_PAGES ? evict_normal_policy() : evict_first_policy();  // a prompt's tiles read them again
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {0, 0, %2}], [%3], %4;"
                 ::"r"(shared_address(shared.codes[stage])), "l"(&params.codes), "r"(page), "r"(landed), "l"(policy)
                 : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(shared.scales[stage])), "l"(params.k_cache + page * params.page_stride + CODE_BYTES),
                 "n"(SCALE_BYTES), "r"(landed), "l"(policy) : "memory");
}

// Memory would idle while the schedule is found. So a warp fetches into L2 some of the first pages of a request, which
// one block or another will read. It takes each request to have one token; if not, only time is lost.
DEVICE void prefetch_first_pages(const Params& params) {
    const int lane = threadIdx.x % 32;
    if (params.rows == 0 || lane >= PAGES_AHEAD) return;
    const int row = blockIdx.x % params.rows, column = blockIdx.x / params.rows * PAGES_AHEAD + lane;
    if (params.first_token + row >= params.requests || column * PAGE_KEYS >= params.width) return;
    const int keys = load_now(params.lengths + row), table_row = table_row_of(params, params.first_token + row);
    if (table_row < 0) return;
    const int page = load_now(params.block_table + table_row * params.table_stride + column * params.table_step);
    if (keys > max(column * PAGE_KEYS, params.most_unscored) && u32(page) < u32(params.pages)) {
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                     ::"l"(params.k_cache + page * params.page_stride), "n"(CODE_BYTES + SCALE_BYTES),
                     "l"(evict_first_policy()));
    }
}

DEVICE void produce(const Params& params, SharedStorage& shared, Share share) {
    Stage stage = {0, 1};  // the phase before the first has ended from the start
    for (Work work; share.next(params, work);) {
        const int* table = params.block_table + work.tile.table_row * params.table_stride;
        const auto look_up = [&](int column) {  // each lane one of the next 32
            column += threadIdx.x;
            return column < work.end_page ? load_now(table + column * params.table_step) : 0;
        };
        int coming = look_up(work.first_page);
#pragma unroll 1
        for (int column = work.first_page; column < work.end_page; column += 32) {
            const int pages = coming, count = min(work.end_page - column, 32);
            coming = look_up(column + 32);
#pragma unroll 1
            for (int i = 0; i < count; ++i, stage.advance(1)) {
                const int page = __shfl_sync(ALL_LANES, pages, i);
                shared.empty[stage.index].wait(stage.phase);
                if (elect_one()) copy_page(params, shared, stage.index, page);
            }
        }
    }
}
