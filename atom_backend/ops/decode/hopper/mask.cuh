// Hides the keys past a request's length, and those that come after a query's own token. In a bundle, also hides
// them from the members that do not hold them.

#include "kernels/mla/online_softmax.cuh"
#include "ops/decode/hopper/call.cuh"

// For a request whose rows start at `first_row` of the tile, which may lie before it.
DEVICE void mask_by_position(const DecodeCall& call, float (&logits)[LOGITS], const Tile& tile, int first_row,
                             int tokens) {
    const int seen_by_all = call.causal ? tile.length - tokens + 1 : tile.length;
    if (tile.first_key + TILE_KEYS <= seen_by_all) return;
#pragma unroll
    for (int i = 0; i < LOGITS; ++i) {
        const int token = call.heads.quotient(own_row(row_index(i)) - first_row);
        const int visible = min(seen_by_all + token, tile.length);
        if (key_step(i) >= visible - tile.first_key - first_own_key()) logits[i] = negative_infinity();
    }
}

#if BUNDLED
// A weight of zero does not cancel NaN, so one request's broken key would reach the rows of the others. The logits
// show such a key, and its infinities and NaNs become zeros before they serve as values.
template <int BYTES>
DEVICE void contain_broken_keys(const float (&logits)[LOGITS], char (&keys)[BYTES]) {
    float probe = 0.0f;
#pragma unroll
    for (int i = 0; i < LOGITS; ++i)
        if (row_index(i) == 0) probe = fmaf(logits[i], 0.0f, probe);
    if (!named_wait_any(QK_BARRIER, QK_THREADS, probe != 0.0f)) return;
    constexpr u32 NOT_FINITE = KEY_BITS == 8 ? 0x7f : BFLOAT16 ? 0x7f80 : 0x7c00;
#pragma unroll 1
    for (int at = threadIdx.x % QK_THREADS; at < BYTES * 8 / KEY_BITS; at += QK_THREADS) {
        unsigned short* wide_keys = reinterpret_cast<unsigned short*>(keys);
        if (KEY_BITS == 8 && (keys[at] & NOT_FINITE) == NOT_FINITE) keys[at] = 0;
        if (KEY_BITS == 16 && (wide_keys[at] & NOT_FINITE) == NOT_FINITE) wide_keys[at] = 0;
    }
}
#endif

template <int BYTES>
DEVICE void mask_unseen_keys(const DecodeCall& call, float (&logits)[LOGITS], const Tile& tile, char (&keys)[BYTES]) {
#if BUNDLED
    if (tile.holder_rows < tile.span.tokens * call.heads.value) {
        contain_broken_keys(logits, keys);
#pragma unroll
        for (int i = 0; i < LOGITS; ++i)
            if (u32(own_row(row_index(i)) - tile.first_holder_row) >= tile.holder_rows) logits[i] = negative_infinity();
    }
    mask_by_position(call, logits, tile, tile.first_holder_row, tile.new_tokens);  // such keys have one holder
#else
    mask_by_position(call, logits, tile, -tile.first_row, tile.span.tokens);
#endif
}
