"""The main loop of the portable decode kernels."""

import triton.language as tl

from atom_backend.kernels.triton_math import add_values, dot, lifted, load_rows
from atom_backend.runtime.triton_kernel import device_function


@device_function
def attend_keys(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    weighted: tl.tensor,
    latent_queries: tl.tensor,
    rope_queries: tl.tensor,
    logit_factor: tl.tensor,
    visible: tl.tensor,  # for each row, the end of the keys that it sees
    start_key: tl.tensor,
    end_key: tl.tensor,
    own_table: tl.tensor,
    table_step: tl.tensor,
    cache: tl.tensor,
    cache_page: tl.tensor,
    cache_slot: tl.tensor,
    cache_step: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    ROPE: tl.constexpr,
    STEP_KEYS: tl.constexpr,
    DTYPE: tl.constexpr,
    FNUZ: tl.constexpr,
    SEVERAL_REQUESTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes a range of one table row's keys into an online softmax: the first three arguments, which it returns."""
    TILE_ROWS: tl.constexpr = weighted.shape[0]
    LATENT: tl.constexpr = weighted.shape[1]
    for first_key in range(start_key, end_key, STEP_KEYS):
        key = first_key + tl.arange(0, STEP_KEYS)
        page = tl.load(own_table + (key // page_size) * table_step, key < end_key, -1)
        stored = (page >= 0) & (page < pages)
        starts = cache + page.to(tl.int64) * cache_page + (key % page_size).to(tl.int64) * cache_slot
        values = load_rows(starts, cache_step, stored, LATENT, DTYPE, FNUZ)
        logits = dot(latent_queries, tl.trans(values), tl.zeros([TILE_ROWS, STEP_KEYS], tl.float32))
        if ROPE > 0:
            rope_keys = load_rows(starts + LATENT * cache_step, cache_step, stored, ROPE, DTYPE, FNUZ)
            logits = dot(rope_queries, tl.trans(rope_keys), logits)
        logits = tl.where(key[None, :] < visible[:, None], logits * logit_factor, float("-inf"))
        if SEVERAL_REQUESTS:  # a weight of zero would not keep one request's NaN out of the others' rows
            values = tl.where(tl.abs(values.to(tl.float32)) < float("inf"), values, tl.zeros_like(values))

        new_max = tl.maximum(row_max, lifted(tl.max(logits, axis=1), DTYPE))
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights, decay = tl.exp2(logits - base[:, None]), tl.exp2(row_max - base)
        row_sum = row_sum * decay + tl.sum(weights, axis=1)
        weighted = add_values(weights.to(values.dtype), values, weighted, decay)
        row_max = new_max
    return row_max, row_sum, weighted
