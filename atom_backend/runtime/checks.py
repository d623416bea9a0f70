"""Argument checks. Each error names the argument, its value and what is supported."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import TypeVar

import torch

# float32 is there for checking results; servers use the other two.
ACTIVATION_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
CACHE_DTYPES = (*ACTIVATION_DTYPES, *FP8_DTYPES)
LATENT_WIDTHS, ROPE_WIDTHS = (32, 64, 128, 256, 512), (0, 16, 32, 64)  # of the absorbed form
MAX_QKV_DIM = 256  # of the expanded form

_Choice = TypeVar("_Choice")


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> torch.Tensor:
    """In `shape`, a number is a required size and a word names a free one."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; supported: {', '.join(map(str, dtypes))}")
    sizes = value.shape
    matches, axis = len(sizes) == len(shape), 0
    for want in shape:  # the plainest loop: this runs for every tensor of every layer
        if matches and type(want) is not str and want != sizes[axis]:
            matches = False
        axis += 1  # noqa: SIM113
    if not matches:
        raise ValueError(f"{name} has shape {list(sizes)}; expected [{', '.join(map(str, shape))}]")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, like the other tensors")
    return value


def check_index_vector(name: str, value: object, size: int | str, device: torch.device) -> torch.Tensor:
    """Lengths and offsets: contiguous int32."""
    vector = check_tensor(name, value, [size], (torch.int32,), device)
    if not vector.is_contiguous():
        raise ValueError(f"{name} has stride {vector.stride(0)}; it must be contiguous")
    return vector


def check_table(block_table: object, table_rows: object, requests: int, device: torch.device) -> None:
    rows = check_tensor("block_table", block_table, ["rows", "pages"], (torch.int32,), device).shape[0]
    if table_rows is not None:
        check_index_vector("table_rows", table_rows, requests, device)
    elif rows < requests:
        raise ValueError(
            f"block_table has {rows} rows; without table_rows it needs one for each of {requests} requests"
        )


def check_count(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; supported: {least} to {most}")
    return int(value)


def check_choice(name: str, value: _Choice, supported: Collection[_Choice]) -> _Choice:
    if value not in supported:
        raise ValueError(f"{name} is {value!r}; supported: {', '.join(map(str, supported))}")
    return value


def check_finite(name: str, value: object) -> float:
    if type(value) is not float and (not isinstance(value, numbers.Real) or isinstance(value, bool)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not abs(float(value)) < math.inf:  # torch.compile cannot trace math.isfinite
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def check_scale(name: str, value: object, device: torch.device) -> tuple[float, torch.Tensor | None]:
    """A per-tensor scale as (host factor, device factor). It may be absent, a number or one float32 on the device."""
    if isinstance(value, torch.Tensor):
        return 1.0, check_tensor(name, value, [1] * value.dim(), (torch.float32,), device)
    return (1.0 if value is None else check_finite(name, value)), None


def check_sink(sink: object, heads: int, device: torch.device) -> torch.Tensor | None:
    """The sink as contiguous float32 `[heads]`. Other float types are converted, which costs a launch."""
    if sink is None:
        return None
    if isinstance(sink, torch.Tensor) and sink.shape != (heads,):
        raise ValueError(
            f"sink has shape {list(sink.shape)}; expected [{heads}]: one logit for each query head, shared by the batch"
        )
    return check_tensor("sink", sink, [heads], ACTIVATION_DTYPES, device).float().contiguous()


def check_kv_lora_rank(value: object) -> int:
    return check_choice("kv_lora_rank", check_count("kv_lora_rank", value, 1), LATENT_WIDTHS)


def check_absorbed_query(
    q: object, latent: int, rope: int, dtypes: Collection[torch.dtype], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The latent and rope parts of `q`, which is one tensor or already that pair."""
    if isinstance(q, (tuple, list)):
        if len(q) != 2:
            raise ValueError(f"q has {len(q)} parts; expected one tensor or the pair (latent, rope)")
        q_latent = check_tensor("q[0]", q[0], ["tokens", "heads", latent], dtypes, device)
        q_rope = check_tensor("q[1]", q[1], [*q_latent.shape[:2], rope], (q_latent.dtype,), device)
    else:
        whole = check_tensor("q", q, ["tokens", "heads", latent + rope], dtypes, device)
        q_latent, q_rope = whole.split_with_sizes([latent, rope], dim=2)
    tokens, heads, _ = q_latent.shape
    check_count("q's head count", heads, 1)
    check_count("q's tokens times heads", tokens * heads, 0, 2**30)
    return q_latent, q_rope if rope else q_latent[..., :0]  # an empty tensor's strides must not choose a variant


def check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, q_rope_dim: int = 0, k_rope_dim: int = 0) -> None:
    """The numbers count the columns of q and k that lie in other tensors."""
    _, heads, own_dim = check_tensor("q", q, ("tokens", "heads", "qk_dim"), ACTIVATION_DTYPES).shape
    dtypes, device, qk_dim = (q.dtype,), q.device, own_dim + q_rope_dim
    if k_rope_dim and k.shape[2] + k_rope_dim != qk_dim:
        raise ValueError(f"k's parts have {k.shape[2]} and {k_rope_dim} columns; expected q's {qk_dim} in all")
    keys, kv_heads, _ = check_tensor("k", k, ("keys", "kv_heads", qk_dim - k_rope_dim), dtypes, device).shape
    v_dim = check_tensor("v", v, (keys, kv_heads, "v_dim"), dtypes, device).shape[2]
    check_count("q's head size", qk_dim, 1, MAX_QKV_DIM)
    check_count("v's head size", v_dim, 1, MAX_QKV_DIM)
    check_count("q's head count", heads, 1)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; supported: the divisors of q's {heads}")


def check_offsets(cu_seqlens_q: object, cu_seqlens_k: object, device: torch.device) -> None:
    length = check_index_vector("cu_seqlens_q", cu_seqlens_q, "requests + 1", device).shape[0]
    check_count("the length of cu_seqlens_q", length, 1)
    check_index_vector("cu_seqlens_k", cu_seqlens_k, length, device)


def check_softmax_scale(scale: object) -> float:
    number = check_finite("scale", scale)
    if number <= 0:
        raise ValueError(f"scale is {number}; it must be positive")
    return number


def check_output(
    name: str, value: object, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> torch.Tensor:
    """The caller's output tensor, checked, or a new one of the first dtype."""
    if value is None:
        return torch.empty(*shape, dtype=dtypes[0], device=device)
    output = check_tensor(name, value, shape, dtypes, device)
    if 0 in output.stride() and any(
        stride == 0 and size > 1 for size, stride in zip(shape, output.stride(), strict=True)
    ):
        raise ValueError(f"{name} has strides {output.stride()}; an output cannot be an expanded view")
    return output


def check_lse_output(
    out_lse: object, return_lse: bool, tokens: int, heads: int, device: torch.device
) -> torch.Tensor | None:
    if return_lse:
        return check_output("out_lse", out_lse, (tokens, heads), (torch.float32,), device)
    if out_lse is not None:
        raise ValueError("out_lse was given with return_lse=False; drop one of them")
    return None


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
