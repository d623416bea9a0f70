"""The check that an output which shares memory with an input can be written in place."""

import torch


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
