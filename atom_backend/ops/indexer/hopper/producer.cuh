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
