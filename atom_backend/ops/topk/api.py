"""`topk_transform`: checks its arguments and picks a kernel."""

import torch

from atom_backend.ops.topk.args import MAX_K, MAX_WIDTH, SCORE_DTYPES, TopkCall
from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.ops.topk.portable.kernel import topk_portable
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, Tier, announce_tier, hopper_tier_allowed, processor_of
from atom_backend.runtime.launch_cache import LaunchCache, describe
from atom_backend.runtime.tracing import untraced

_INT32 = (torch.int32,)

_launch_cache = LaunchCache()


@untraced
def topk_transform(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    row_starts: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int | None = None,
    table_rows: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    lengths_are_ends: bool = False,
    draft_rows: int = 1,
    compress_ratio: int = 1,
    out: torch.Tensor | None = None,
    raw_out: torch.Tensor | None = None,
    starts_early: bool = False,
) -> torch.Tensor:
    """Pick the positions of the k best scores in each row's window, exactly.

    Ties go to the lowest position, -0 equals +0, and NaN ranks below -inf. A window is cut off at the end of `scores`
    and of its page table. A negative length or start, or a table row that does not exist, gives an empty window.

    Args:
        scores: float32 or bfloat16 `[rows, width]`, with any strides. It is never written.
        lengths: int32 `[rows // draft_rows]`: the number of scores in each window.
        k: 1 to 4096.
        row_starts: int32 `[rows]`: each window's first column; 0 by default.
        page_table, page_size: int32 `[table rows, pages]` and any page size. Position `p` becomes the cache slot
            `table[p // page_size] * page_size + p % page_size`.
        table_rows: int32 `[rows]`: each row's row of the table. By default the table has a row for each length.
        offsets: int32 `[rows]`, added to each row's picks after any page lookup.
        lengths_are_ends: `lengths` holds the column after each window's last instead.
        draft_rows: That many consecutive rows share an entry of `lengths`. It is the last row's, and each row before
            has one fewer.
        compress_ratio: `lengths` counts tokens, and each whole group of this many has one score. The division comes
            after the step for `draft_rows`.
        out, raw_out: int32 `[rows, k]`, with any strides. `raw_out` gets the positions without lookup or offset.
        starts_early: On Hopper, use a programmatic dependent launch. That saves time only after a kernel that signals
            its dependents, and never changes the result.

    Returns:
        int32 `[rows, k]`: `min(length, k)` picks in ascending order of position, counted from the window's start,
        and then -1.
    """
    readable_bytes = hopper.readable_bytes(scores) if isinstance(scores, torch.Tensor) else 0
    settings = (k, page_size, lengths_are_ends, draft_rows, compress_ratio, starts_early, readable_bytes)
    inputs = (scores, lengths, row_starts, page_table, table_rows, offsets)
    signature = describe((*inputs, out, raw_out), settings)
    if repeated := _launch_cache.repeat(signature, out, raw_out):
        return repeated[0]

    checks.check_tensor("scores", scores, ("rows", "width"), SCORE_DTYPES)
    (rows, width), device = scores.shape, scores.device
    checks.check_count("scores' row count", rows, 0)
    checks.check_count("scores' width", width, 0, MAX_WIDTH)
    k = checks.check_count("k", k, 1, MAX_K)
    draft_rows = checks.check_count("draft_rows", draft_rows, 1)
    compress_ratio = checks.check_count("compress_ratio", compress_ratio, 1)
    if rows % draft_rows:
        raise ValueError(f"draft_rows is {draft_rows}; it must divide the {rows} rows of scores")
    for name, flag in (("lengths_are_ends", lengths_are_ends), ("starts_early", starts_early)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {type(flag).__name__}")
    checks.check_index_vector("lengths", lengths, rows // draft_rows, device)
    for name, vector in (("row_starts", row_starts), ("table_rows", table_rows), ("offsets", offsets)):
        if vector is not None:
            checks.check_index_vector(name, vector, rows, device)
    page_size = _check_paging(page_table, page_size, table_rows, len(lengths), device)
    out = checks.check_output("out", out, (rows, k), _INT32, device)
    if raw_out is not None:
        checks.check_output("raw_out", raw_out, (rows, k), _INT32, device)
        if rows and raw_out.data_ptr() == out.data_ptr():
            raise ValueError("raw_out is the same memory as out; they must not overlap")

    call = TopkCall(
        scores=scores,
        lengths=lengths,
        k=k,
        row_starts=row_starts,
        page_table=page_table,
        page_size=page_size,
        table_rows=table_rows,
        offsets=offsets,
        draft_rows=draft_rows,
        compress_ratio=compress_ratio,
        lengths_are_ends=lengths_are_ends,
        out=out,
        raw_out=raw_out,
        starts_early=starts_early,
    )
    processor = processor_of(device)
    tier = tier_for(processor, hopper.follows_strides(call))
    announce_tier("topk_transform", tier, processor.name)
    if tier == "Hopper":
        _launch_cache.launch(signature, hopper.Launch(call, processor), inputs, out, raw_out)
    else:
        topk_portable(call)
    return out


def tier_for(processor: Processor, plain_strides: bool = True) -> Tier:
    """The tier that serves such calls. `plain_strides` are those that `hopper.follows_strides` accepts."""
    return "Hopper" if hopper_tier_allowed(processor) and plain_strides else "portable"


def _check_paging(
    page_table: torch.Tensor | None,
    page_size: int | None,
    table_rows: torch.Tensor | None,
    requests: int,
    device: torch.device,
) -> int:
    """Returns the page size, which is 1 without a table."""
    if page_table is None:
        for name, value in (("page_size", page_size), ("table_rows", table_rows)):
            if value is not None:
                raise ValueError(f"{name} was given without page_table; pass both or neither")
        return 1
    checks.check_tensor("page_table", page_table, ("table rows", "pages"), _INT32, device)
    if table_rows is None and len(page_table) < requests:
        raise ValueError(
            f"page_table has {len(page_table)} rows; without table_rows it needs one for each of the {requests} lengths"
        )
    if page_size is None:
        raise ValueError("page_table was given without page_size; pass both or neither")
    return checks.check_count("page_size", page_size, 1)
