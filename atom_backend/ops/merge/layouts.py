"""How partial attention results lie in memory. Prefill, which merges its state, shares this."""

import torch


def rows_in_both_layouts(dim: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Two `[0, 1, dim]` tensors, for warm-up: one that is aligned, and one that needs a general kernel."""
    return [torch.empty_strided((0, 1, dim), (16 * dim, 16 * dim, step), dtype=dtype, device=device) for step in (1, 2)]


def check_in_place(name: str, output: torch.Tensor | None, **inputs: torch.Tensor) -> None:
    """A block reads its rows before it writes them, so an alias is safe only if its rows are the input's own."""
    if output is None:
        return
    for input_name, tensor in inputs.items():
        if output.data_ptr() != tensor.data_ptr() or output.numel() == 0:
            continue
        steps = zip(output.shape, output.stride(), tensor.stride(), strict=True)
        if output.dtype != tensor.dtype or any(size > 1 and ours != theirs for size, ours, theirs in steps):
            raise ValueError(
                f"{name} ({output.dtype}, strides {output.stride()}) starts where {input_name} ({tensor.dtype}, "
                f"strides {tensor.stride()}) does; to write in place, pass the same view"
            )
