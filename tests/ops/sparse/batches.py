"""Arguments for `sparse_mla`, in which every slot that no token may read holds NaN."""

import torch

from atom_backend import sparse_mla
from atom_backend.ops.sparse.formats import FORMATS, PACKINGS, KvFormat, pack
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.ops.sparse.workspace import workspace_bytes
from tests.helpers.common import assert_attention_close, nans

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# By name: the format, the dtypes of q and of a plain cache, and the width of a key.
CACHES = {
    "bf16": ("plain", BF16, BF16, 576),
    "fp16": ("plain", FP16, FP16, 576),
    "fp8": ("plain", BF16, FP8, 576),
    "v32": ("deepseek_v32", BF16, None, 576),
    "v4": ("deepseek_v4", BF16, None, 512),
}


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def cache_of(keys, name):
    """Stores `[pages, page_size, width]`. A key of NaN becomes bytes that are NaN in every type."""
    kv_format, _, kv_dtype, _ = CACHES[name]
    if kv_format == "plain":
        return keys.to(kv_dtype)
    layout, unused = FORMATS[kv_format], keys[..., 0].isnan()
    cache = pack(keys.nan_to_num(), layout)
    if layout == KvFormat.DEEPSEEK_V4:
        unused = torch.cat([unused.repeat_interleave(count, dim=1) for count in (576, 8)], dim=1)
        cache.flatten(1).masked_fill_(unused, 0xFF)
    else:
        cache[unused] = 0xFF
    assert cache.shape[2] == PACKINGS[layout].token_bytes
    return cache


def random_picks(name, tokens, k, device, page_size, width, ragged):
    """(cache, indices, lengths). Ragged picks have holes, and point at NaN from each token's length on."""
    pages = -(-(2 * k + 8) // page_size)
    slots = pages * page_size
    sizes = torch.rand(slots, width // 64, 1) + 0.25  # so that no two scales of a key are alike
    keys = (torch.randn(slots, width // 64, 64) * sizes).flatten(1)
    keys[::7] = torch.nan
    usable = torch.arange(slots)[torch.arange(slots) % 7 != 0]
    indices, lengths = usable[torch.randint(len(usable), (tokens, k))], None
    if ragged:
        lengths = torch.randint(k + 1, (tokens,), dtype=torch.int32)
        lengths[0] = k
        indices[torch.rand(tokens, k) < 0.1] = -1
        indices[torch.rand(tokens, k) < 0.02] = slots
        indices[torch.arange(k) >= lengths[:, None]] = 7
        lengths = lengths.to(device)
    return cache_of(keys.view(pages, page_size, width).to(device), name), indices.int().to(device), lengths


def random_batch(name, device, *, tokens=2, heads=16, k=150, page_size=64, extra_k=None, ragged=True, width=None):
    kv_format, dtype, kv_dtype, usual_width = CACHES[name]
    width = width or usual_width
    kv_cache, indices, lengths = random_picks(name, tokens, k, device, page_size, width, ragged)
    batch = {"q": torch.randn(tokens, heads, width).to(device, dtype), "kv_cache": kv_cache, "indices": indices}
    batch |= {"scale": 0.1, "kv_format": kv_format, "kv_lora_rank": 512 if width >= 512 else 256, "lengths": lengths}
    batch["sink"] = torch.randn(heads, device=device) + 5  # near the LSE
    if extra_k is not None:
        batch["extra"] = random_picks(name, tokens, extra_k, device, 2, width, ragged)
    if kv_dtype == FP8:
        batch["kv_scale"] = torch.tensor(0.75, device=device)
    return batch


def run(batch, **options):
    """Calls `sparse_mla` with outputs and scratch full of NaN."""
    q = batch["q"] if isinstance(batch["q"], torch.Tensor) else batch["q"][0]
    (tokens, heads, _), latent, device = q.shape, batch.get("kv_lora_rank", 512), q.device
    buffers = {
        "out": nans(tokens, heads, latent, dtype=q.dtype, device=device),
        "out_lse": nans(tokens, heads, dtype=torch.float32, device=device),
        "workspace": torch.full((workspace_bytes(device, heads, latent),), 0xFF, dtype=torch.uint8, device=device),
    }
    return sparse_mla(**batch | buffers | options)


def assert_matches_reference(batch, **options):
    out, lse = run(batch, **options)
    want_out, want_lse = sparse_reference(**batch)
    if batch.get("kv_format") == "deepseek_v32" and out.dtype == BF16:
        # Most kernels round a scaled key to bfloat16, as the engines' own do.
        torch.testing.assert_close(lse.double(), want_lse, atol=3e-2, rtol=0)
        assert ((out - want_out).norm(dim=-1) <= 3e-2 * want_out.norm(dim=-1)).all()
        return
    assert_attention_close(out, lse, want_out, want_lse)
