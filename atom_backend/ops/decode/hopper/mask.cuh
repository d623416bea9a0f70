// Hides the keys past a request's length, and those that come after a query's own token.

#include "kernels/mla/online_softmax.cuh"
#include "ops/decode/hopper/call.cuh"

DEVICE void mask_unseen_keys(const DecodeCall& call, float (&logits)[LOGITS], const Tile& tile) {
    const int seen_by_all = call.causal ? tile.length - tile.span.tokens + 1 : tile.length;
    if (tile.first_key + TILE_KEYS <= seen_by_all) return;
#pragma unroll
    for (int i = 0; i < LOGITS; ++i) {
        const int token = call.heads.quotient(tile.first_row + own_row(row_index(i)));
        const int visible = min(seen_by_all + token, tile.length);
        if (key_step(i) >= visible - tile.first_key - first_own_key()) logits[i] = negative_infinity();
    }
}
