"""Answers worked out on paper. With q = 0, the output is the mean of the picked values and the LSE is ln(count)."""

import math

import pytest
import torch

from atom_backend import merge_states, topk_transform
from tests.ops.sparse.batches import BF16, CACHES, FP8, cache_of, ints, run

NAN, INF = math.nan, math.inf
each_cache = pytest.mark.parametrize("name", ["bf16", "fp8", "v32", "v4"])


def values_cache(name, values, device, page_size=1):
    """Each key is one number, repeated."""
    keys = torch.tensor(values, dtype=torch.float32, device=device).view(-1, page_size, 1)
    return cache_of(keys.repeat(1, 1, CACHES[name][3]), name)


def attend(name, kv_cache, indices, heads=3, **options):
    kv_format, dtype, _, width = CACHES[name]
    q = torch.zeros(len(indices), heads, width, dtype=dtype, device=kv_cache.device)
    indices = torch.as_tensor(indices, dtype=torch.int32, device=q.device)
    return run({"q": q, "kv_cache": kv_cache, "indices": indices, "scale": 1.0, "kv_format": kv_format} | options)


def assert_tokens(result, values, lses):
    out, lse = (each.float().cpu() for each in result)
    torch.testing.assert_close(out, torch.tensor(values).float()[:, None, None].expand_as(out), atol=0, rtol=5e-3)
    torch.testing.assert_close(lse, torch.tensor(lses).float()[:, None].expand_as(lse), atol=1e-4, rtol=1e-6)


@each_cache
@pytest.mark.parametrize("leading_holes", [0, 64])
def test_holes(device, tier, name, leading_holes):
    cache = values_cache(name, [NAN, NAN, 1, NAN, NAN, 3], device)
    assert_tokens(attend(name, cache, [[-1] * leading_holes + [2, -1, 5, -1]]), [2], [math.log(2)])


@each_cache
def test_a_split_token_over_zeros_is_zero(device, tier, name):
    """As a graph's padding is, which picks a slot that nothing has written."""
    assert_tokens(attend(name, values_cache(name, [0], device), [[0] * 130]), [0], [math.log(130)])


@each_cache
def test_nothing_selected(device, tier, name):
    cache = values_cache(name, [NAN, 1, NAN, NAN], device, page_size=2)[:1]
    indices = [[-1] * 130, [2, 3, 2**31 - 1, -(2**31)] + [-7] * 126, [0] * 130, [0] * 130, [1] + [0] * 129, [1] * 130]
    for tokens in (slice(0, 2), slice(2, 4), slice(0, 6)):  # split and whole
        result = attend(name, cache, indices[tokens], lengths=ints([130, 130, 0, -4, 1, 999], device)[tokens])
        assert_tokens(result, [0, 0, 0, 0, 1, 1][tokens], [-INF, -INF, -INF, -INF, 0, math.log(130)][tokens])
    assert_tokens(attend(name, cache[:0], [[0]]), [0], [-INF])


@each_cache
def test_two_caches_share_one_softmax(device, tier, name):
    window = values_cache(name, [NAN, NAN, NAN, NAN, 1, NAN, NAN, NAN], device, page_size=4)
    compressed = values_cache(name, [NAN, NAN, NAN, 4], device, page_size=2)
    extra = compressed, ints([[3, 3, 4], [3, 0, 0], [0, 0, 0]], device), ints([3, 1, 0], device)
    result = attend(name, window, [[4], [0], [4]], lengths=ints([1, 0, 1], device), extra=extra)
    assert_tokens(result, [3, 4, 1], [math.log(3), 0, 0])


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("keys", "sink", "value", "lse"),
    [
        (300, math.log(100), 3, math.log(400)),
        (300, -INF, 4, math.log(300)),
        (300, INF, 0, 1e30),
        (300, 200.0, 0, 200),
        (0, 0.5, 0, 0.5),
    ],
)
def test_a_sink_counts_once(device, tier, batch_invariant, keys, sink, value, lse):
    cache, half = values_cache("v4", [4, NAN], device, page_size=2), ints([keys // 2], device)
    options = {"sink": torch.full((3,), sink, device=device), "batch_invariant": batch_invariant}
    result = attend("v4", cache, [[0] * 150], lengths=half, extra=(cache, ints([[0] * 150], device), half), **options)
    assert_tokens(result, [value], [lse])


def test_a_sink_survives_a_merge(device, tier):
    cache = values_cache("bf16", [4], device)
    only_sink = attend("bf16", cache, [[-1]], sink=torch.full((3,), math.log(100), device=device))
    assert_tokens(merge_states(*only_sink, *attend("bf16", cache, [[0] * 300])), [3], [math.log(400)])


@pytest.mark.parametrize("on_device", [False, True])
def test_the_cache_scale_reaches_keys_and_values(device, tier, on_device):
    q = torch.zeros(1, 3, 576, dtype=BF16, device=device)
    q[..., 0] = 1
    kv_scale = torch.tensor(0.5, device=device) if on_device else 0.5
    result = attend("fp8", values_cache("fp8", [0, 2], device), [[0, 1]], q=q, scale=math.log(3), kv_scale=kv_scale)
    assert_tokens(result, [0.75], [math.log(4)])


def as_bytes(values, dtype):
    return torch.tensor(values).to(dtype).view(torch.uint8)


def test_the_bytes_of_a_v32_key(device, tier):
    scales = as_bytes([0.5, 3.0, 1000.0, 2**-20], torch.float32)
    key = torch.cat([torch.full((512,), 0xB8, dtype=torch.uint8), scales, as_bytes(list(range(64)), BF16)])  # -1
    q = torch.zeros(1, 1, 576, dtype=BF16, device=device)
    q[..., 130], q[..., 512 + 9] = 2, 1
    out, lse = attend("v32", key.to(device).view(1, 1, 656), [[0]], q=q)
    assert out.flatten().tolist() == [value for value in (-0.5, -3, -1000, -(2**-20)) for _ in range(128)]
    assert float(lse) == pytest.approx(2 * -3 + 9)


def test_the_bytes_of_a_v4_page(device, tier):
    page = torch.full((1728,), 0xFF, dtype=torch.uint8)  # two rows, their scales, and padding
    page[576:1024], page[1024:1152] = 0x3C, as_bytes(list(range(64)), BF16)  # 1.5
    page[1160:1167] = torch.tensor([127, 126, 128, 100, 140, 127, 130])
    out, _ = attend("v4", page.to(device)[:1168].view(1, 2, 584), [[1]], heads=1)
    scaled = [1.5 * 2**exponent for exponent in (0, -1, 1, -27, 13, 0, 3) for _ in range(64)]
    assert out.flatten().tolist() == scaled + list(range(64))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_every_finite_fp8_value_is_read_exactly(device, tier, dtype):
    codes = (torch.arange(576, device=device) % 256).to(torch.uint8)
    cache = codes.masked_fill(codes % 128 == 127, 0).view(FP8).view(1, 1, 576)
    out, _ = attend("fp8", cache, [[0]], q=torch.zeros(1, 1, 576, dtype=dtype, device=device))
    assert torch.equal(out.float(), cache[..., :512].float())


@pytest.mark.parametrize("column", [1, 2, 511])
def test_a_small_number_beside_a_querys_largest_is_read_exactly(device, tier, column):
    q, key = torch.zeros(1, 1, 576, dtype=BF16, device=device), torch.zeros(1, 1, 576, device=device)
    q[..., 0], q[..., column], key[..., column] = -(2**30), 255 / 128, 4
    _, lse = attend("fp8", key.to(FP8), [[0]], q=q)
    assert float(lse) == pytest.approx(255 / 32)


def test_takes_the_slots_that_top_k_looks_up(device, tier):
    scores = torch.arange(6.0, device=device)[None]
    slots = topk_transform(scores, ints([6], device), 1, page_table=ints([[7, 2]], device), page_size=4)
    cache = values_cache("bf16", [NAN] * 9 + [5] + [NAN] * 22, device, page_size=4)
    assert_tokens(attend("bf16", cache, [[int(slots), -1]]), [5], [0])


@pytest.mark.gpu
@each_cache
def test_pages_past_32_bit_offsets(device, tier, name):
    page = values_cache(name, [NAN] * 63 + [3], device, page_size=64)
    for last in (58_255, 116_509):
        cache = page.new_empty((last + 1) * page.stride(0)).as_strided((last + 1, *page.shape[1:]), page.stride())
        cache[last] = page[0]
        assert_tokens(attend(name, cache, [[64 * last + 63]]), [3], [0])
        del cache


@pytest.mark.gpu
def test_more_tokens_than_a_grid_has_rows(device, tier):
    out, lse = attend("v4", values_cache("v4", [3, NAN], device, page_size=2), [[0]] * 70_000, heads=1)
    assert (out == 3).all() and (lse.abs() < 1e-6).all()
