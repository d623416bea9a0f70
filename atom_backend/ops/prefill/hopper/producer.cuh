// The producer warp: takes work from the queue, tells the consumers, and copies their operands to shared memory.

#include "ops/prefill/hopper/schedule.cuh"

// Where a panel comes from.
struct Source {
    const TensorMap& map;
    int column, head;
};

// Copies up to BOX_ROWS rows from `first` on. `launch.py` shapes the map so that the rows from `end` on arrive as
// zeros: they belong to another request or to none, and may hold NaN.
template <int PANELS, int BOX_ROWS, int DEPTH>
DEVICE void copy_tile(Ring<DEPTH>& ring, u32 use, void* tile, const TensorMap& map, int first, int end, int head,
                      const Source& last) {
    const int rows = min(end - first, BOX_ROWS);
    ring.wait_until_empty(use);
    if (!elect_one()) return;
    ring.full(use).arrive_expecting(PANELS * BOX_ROWS * ROW_BYTES);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        const u32 to = shared_address(tile) + panel * BOX_ROWS * ROW_BYTES;
        const Source from = panel == PANELS - 1 ? last : Source{map, panel * PANEL_COLUMNS, head};
        copy_box(to, from.map, from.column, BOX_ROWS - rows, from.head, first + rows, ring.full(use));
    }
}

// Copies a tile's operands in the order of their use, and claims a further item from the queue.
DEVICE int copy_operands(const Arguments& args, SharedStorage& shared, const Work& work, u32& q_uses, u32& kv_uses) {
    const int kv_head = uniform(u32(work.head) / args.heads_per_kv_head), end = uniform(work.first_key + work.keys);
    const auto claim = [&] { return threadIdx.x == 0 && args.counters ? atomicAdd(args.counters, 1) : 0; };
    const auto copy_keys = [&](u32 use, int key) {
        const Source rope = {args.k_rope, args.k_rope_column, min(kv_head, args.last_k_rope_head)};
        copy_tile<QK_PANELS, TILE_KEYS>(shared.k_ring, use, shared.k[use % STAGES], args.k, key, end, kv_head, rope);
    };
    const auto copy_values = [&](u32 use, int key) {
        const Source last = {args.v, V_DIM - PANEL_COLUMNS, kv_head};
        copy_tile<V_PANELS, TILE_KEYS>(shared.v_ring, use, shared.v[use % STAGES], args.v, key, end, kv_head, last);
    };
    int key = uniform(work.first_key);
    if (key == end) return uniform(claim());

    if (!Q_IN_REGISTERS) copy_keys(kv_uses, key);  // Q's buffer is then in use for longer than K's
    const int end_row = work.first_row + work.rows;
    copy_tile<QK_PANELS, TILE_ROWS>(shared.q_ring, q_uses++, shared.q, args.q, work.first_row, end_row, work.head,
                                    {args.q_rope, args.q_rope_column, work.head});
    if (Q_IN_REGISTERS) copy_keys(kv_uses, key);
#pragma unroll 1
    for (; key + TILE_KEYS < end; key += TILE_KEYS, ++kv_uses) {
        copy_keys(kv_uses + 1, key + TILE_KEYS);
        copy_values(kv_uses, key);
    }
    const int claimed = claim();  // this late, so that the next tile goes to a block that is nearly free
    copy_values(kv_uses++, key);
    return uniform(claimed);
}

DEVICE void produce(const Arguments& args, SharedStorage& shared) {
    Schedule schedule(args, shared);
    int place = blockIdx.x;
    for (u32 works = 0, q_uses = 0, kv_uses = 0;; ++works) {
        Work& work = shared.work[works % WORK_STAGES];
        shared.work_ring.wait_until_empty(works);
        const bool found = schedule.describe(args, shared, place, work);
        __syncwarp();
        shared.work_ring.full(works).arrive();
        if (!uniform(found)) return;
        const int claimed = copy_operands(args, shared, work, q_uses, kv_uses);
        place = gridDim.x + (args.counters ? claimed : works * gridDim.x + blockIdx.x);
    }
}
