"""The byte layouts of the caches that `sparse_mla` reads. docs/sparse.md draws them."""

import enum
from dataclasses import dataclass

import torch


class KvFormat(enum.IntEnum):
    """The kernels know the formats by these numbers."""

    PLAIN = 0
    DEEPSEEK_V32 = 1
    DEEPSEEK_V4 = 2


FORMATS = {kv_format.name.lower(): kv_format for kv_format in KvFormat}


@dataclass(frozen=True)
class Packing:
    token_bytes: int
    fp8_values: int  # a key is these, then 64 in bfloat16
    scale_group: int  # fp8 values that share a scale
    rope: int  # columns of a key that are no part of its value


PACKED_LATENT = 512
PACKINGS = {
    KvFormat.DEEPSEEK_V32: Packing(token_bytes=656, fp8_values=512, scale_group=128, rope=64),
    KvFormat.DEEPSEEK_V4: Packing(token_bytes=584, fp8_values=448, scale_group=64, rope=0),
}
V4_ROW_BYTES = 576  # a page holds its rows, and then 8 bytes of scales for each


def slot_stride(cache: torch.Tensor, kv_format: KvFormat) -> int:
    """The elements from one row of a page to the next. A V4 cache's own stride is that of a view."""
    return V4_ROW_BYTES if kv_format == KvFormat.DEEPSEEK_V4 else cache.stride(1)


def unpack(cache: torch.Tensor, kv_format: KvFormat, slots: torch.Tensor) -> torch.Tensor:
    """The keys in these slots of a packed cache, as float64 `[slots, width]`."""
    packing, page_size = PACKINGS[kv_format], cache.shape[1]
    page, row = slots // page_size, slots % page_size
    if kv_format == KvFormat.DEEPSEEK_V32:
        fp8, scale_bytes, rope = cache[page, row].split([512, 16, 128], dim=1)
        scales = scale_bytes.contiguous().view(torch.float32).double()
    else:
        rows, exponents = _v4_parts(cache)
        fp8, rope = rows[page, row].split([448, 128], dim=1)
        scales = torch.exp2(exponents[page, row, :7].double() - 127)
    scaled = fp8.view(torch.float8_e4m3fn).double() * scales.repeat_interleave(packing.scale_group, dim=1)
    return torch.cat([scaled, rope.contiguous().view(torch.bfloat16).double()], dim=1)


def pack(keys: torch.Tensor, kv_format: KvFormat) -> torch.Tensor:
    """Quantises `[pages, page_size, width]`, for checks and benchmarks. A server's cache is written by its engine."""
    packing, (pages, page_size, _) = PACKINGS[kv_format], keys.shape
    groups = keys[..., : packing.fp8_values].float().unflatten(2, (-1, packing.scale_group))
    scales = groups.abs().amax(dim=3).clamp(min=1e-4) / torch.finfo(torch.float8_e4m3fn).max
    if kv_format == KvFormat.DEEPSEEK_V4:
        scales = scales.log2().ceil().exp2()
    fp8 = (groups / scales[..., None]).flatten(2).to(torch.float8_e4m3fn).view(torch.uint8)
    rope = keys[..., packing.fp8_values :].to(torch.bfloat16).view(torch.uint8)
    if kv_format == KvFormat.DEEPSEEK_V32:
        return torch.cat([fp8, scales.view(torch.uint8), rope], dim=2)

    page_bytes = page_size * packing.token_bytes
    padded = fp8.new_zeros(pages, page_bytes + -page_bytes % V4_ROW_BYTES)
    cache: torch.Tensor = padded[:, :page_bytes].view(pages, page_size, packing.token_bytes)
    rows, exponents = _v4_parts(cache)
    rows.copy_(torch.cat([fp8, rope], dim=2))
    exponents[..., :7] = scales.view(torch.int32) >> 23
    return cache


def _v4_parts(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of `[pages, page_size, 576]` and `[pages, page_size, 8]`."""
    page_size = cache.shape[1]
    rows, exponents = cache.flatten(1).split([page_size * V4_ROW_BYTES, page_size * 8], dim=1)
    return rows.unflatten(1, (page_size, V4_ROW_BYTES)), exponents.unflatten(1, (page_size, 8))
