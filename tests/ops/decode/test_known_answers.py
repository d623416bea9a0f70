"""Cases whose answers are derived on paper, each aimed at one kind of fault."""

from math import inf, log

import pytest
import torch

from atom_backend import merge_states
from tests.ops.decode.batches import assert_rows, decode, filled, ints

pytestmark = pytest.mark.usefixtures("tier")


def test_padded_request_is_empty(device):
    batch = filled([[2] * 5, [3] * 5, [4] * 5, []], device)
    assert_rows(decode(batch), [2, 3, 4, 0], [log(5)] * 3 + [-inf])


def test_negative_length_is_empty(device):
    batch = filled([[1, 3], [5]], device) | {"seq_lens": ints([2, -4], device)}
    assert_rows(decode(batch), [2, 0], [log(2), -inf])


def test_falling_offsets_are_empty(device):
    batch = filled([[1] * 8, [5] * 8], device, new_tokens=5) | {"cu_seqlens_q": ints([0, 8, 3], device)}
    assert_rows(decode(batch), [1] * 8 + [0] * 2, [log(count) for count in range(1, 9)] + [-inf] * 2)


def test_tokens_outside_the_offsets_are_empty(device):
    batch = filled([[7], [], [9]], device, new_tokens=2) | {"cu_seqlens_q": ints([1, 2, 2, 3], device)}
    assert_rows(decode(batch), [0, 7, 9, 0, 0, 0], [-inf, 0, 0, -inf, -inf, -inf])
    batch["sink"] = torch.zeros(16, device=device)
    assert_rows(decode(batch), [0, 3.5, 4.5, 0, 0, 0], [0, log(2), log(2), 0, 0, 0])


@pytest.mark.parametrize(("page_size", "length"), [(4, 13), (16, 77), (64, 65)])
def test_stale_slots_are_not_read(device, page_size, length):
    assert_rows(decode(filled([[1] * length], device, page_size=page_size)), [1], [log(length)])


@pytest.mark.parametrize("splitting", [{"num_splits": 2}, {"batch_invariant": True}])
def test_splits_of_zeros_under_a_large_scale_are_zero(device, splitting):
    batch = filled([[0] * 130], device)
    batch |= {"kv_cache": batch["kv_cache"].to(torch.float8_e4m3fn), "kv_scale": 4096.0}
    assert_rows(decode(batch, **splitting), [0], [log(130)])


def test_more_splits_than_keys(device):
    assert_rows(decode(filled([[1, 2, 3]], device), num_splits=16), [2], [log(3)])


@pytest.mark.parametrize("num_splits", [1, 5, None])
def test_split_that_the_first_tokens_cannot_see(device, num_splits):
    batch = filled([[1] * 256 + [258] * 4], device, new_tokens=8)
    counts = range(253, 261)
    means = [(count + 257 * max(count - 256, 0)) / count for count in counts]
    assert_rows(decode(batch, num_splits=num_splits), means, [log(count) for count in counts])


@pytest.mark.parametrize("heads", [8, 16])
def test_draft_tokens_do_not_look_ahead(device, heads):
    batch = filled([[1, 2, 3, 4]], device, heads=heads, new_tokens=2)
    assert_rows(decode(batch), [2, 2.5], [log(3), log(4)])
    assert_rows(decode(batch | {"causal": False}), [2.5, 2.5], [log(4), log(4)])


def test_more_new_tokens_than_keys(device):
    assert_rows(decode(filled([[6]], device, new_tokens=3)), [0, 0, 6], [-inf, -inf, 0])


def test_tokens_are_not_requests(device):
    batch = filled([[1, 3, 5], [10, 30, 50]], device, new_tokens=3)
    assert_rows(decode(batch), [1, 2, 3, 10, 20, 30], [0, log(2), log(3)] * 2)


def test_table_rows_choose_the_row(device):
    batch = filled([[1], [2], [3]], device) | {"table_rows": ints([2, 2, 0], device)}
    assert_rows(decode(batch), [3, 3, 1], [0, 0, 0])
    assert_rows(decode(batch | {"table_rows": ints([-1, 1, 3], device)}), [0, 2, 0], [-inf, 0, -inf])


def test_nothing_outside_the_table_or_cache_is_read(device):
    batch = filled([[4] * 128], device)
    batch |= {"block_table": batch["block_table"][:, :2], "seq_lens": ints([2**31 - 1], device)}
    assert_rows(decode(batch), [4], [log(128)])
    for missing_page in (-1, 2**30):  # reads as zeros
        batch["block_table"][0, 1] = missing_page
        assert_rows(decode(batch), [2], [log(128)])


@pytest.mark.parametrize("value", [1e30, 1e-30])
def test_splits_keep_the_range_of_bfloat16(device, value):
    out, _ = decode(filled([[value] * 200], device, dtype=torch.bfloat16), num_splits=4)
    torch.testing.assert_close(out.float(), torch.full_like(out, value).float(), rtol=1e-2, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 64])
def test_offsets_past_32_bits(device, length):
    cache = torch.empty(116_510, 64, 576, dtype=torch.float16, device=device)
    for page in (58_255, 116_509):
        cache[page] = 3
        batch = filled([[3] * length], device) | {"kv_cache": cache, "block_table": ints([[page]], device)}
        assert_rows(decode(batch), [3], [log(length)])
        cache[page] = torch.nan


class TestSinks:
    @staticmethod
    def with_sink(values, sink, device):
        return filled([values], device) | {"sink": torch.full((16,), sink, device=device)}

    @pytest.mark.parametrize("num_splits", [1, 2, 5, 16, None])
    def test_counted_once(self, device, num_splits):
        assert_rows(decode(self.with_sink([4] * 300, log(100), device), num_splits=num_splits), [3], [log(400)])

    @pytest.mark.parametrize(
        ("keys", "sink", "out", "lse"),
        [(300, -inf, 4, log(300)), (300, inf, 0, 1e30), (300, 100.0, 0, 100), (0, 0.5, 0, 0.5), (0, -inf, 0, -inf)],
    )
    def test_extremes(self, device, keys, sink, out, lse):
        assert_rows(decode(self.with_sink([4] * keys, sink, device)), [out], [lse])

    @pytest.mark.parametrize(
        ("keys", "sink", "out", "lse"), [(100, log(100), 3, log(400)), (0, log(100), 3, log(400)), (0, inf, 0, 1e30)]
    )
    def test_through_a_merge(self, device, keys, sink, out, lse):
        with_sink, rest = decode(self.with_sink([4] * keys, sink, device)), decode(filled([[4] * (300 - keys)], device))
        assert_rows(merge_states(*with_sink, *rest), [out], [lse])

    def test_second_rank_uses_its_own_heads(self, device):
        sinks = torch.arange(1.0, 17.0, device=device).log()
        out, lse = decode(filled([[1]], device, heads=8, new_tokens=1) | {"sink": sinks[8:]})
        masses = torch.arange(10.0, 18.0, device=device)
        torch.testing.assert_close(lse[0], masses.log())
        torch.testing.assert_close(out[0, :, 0], (1 / masses).half())


class TestFp8:
    @pytest.mark.parametrize("on_device", [False, True])
    @pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float16])
    def test_scale_reaches_keys_and_values(self, device, cache_dtype, on_device):
        batch = filled([[0, 2]], device)
        batch["q"][..., 0] = 4
        scales = {"kv_scale": 0.5, "q_scale": 0.25}
        batch |= {name: torch.tensor(value, device=device) for name, value in scales.items()} if on_device else scales
        batch |= {"kv_cache": batch["kv_cache"].to(cache_dtype), "scale": log(3)}
        assert_rows(decode(batch), [0.75], [log(4)])

    @pytest.mark.parametrize("q_dtype", [torch.float16, torch.bfloat16])
    @pytest.mark.parametrize(("dialect", "one"), [(torch.float8_e4m3fn, 1.0), (torch.float8_e4m3fnuz, 0.5)])
    def test_every_byte_of_both_dialects(self, device, dialect, one, q_dtype):
        codes = torch.arange(576).remainder(256).to(torch.uint8)
        codes[codes.view(dialect).float().isnan()] = 0
        batch = filled([[0]], device, dtype=q_dtype) | {"block_table": ints([[0]], device)}
        out, _ = decode(batch | {"kv_cache": codes.to(device).view(dialect)[None, None]})
        assert out[0, 0, 0x38] == one
        assert torch.equal(out[0, 0].cpu().float(), codes[:512].view(dialect).float())

    @pytest.mark.parametrize(("dialect", "nan"), [(torch.float8_e4m3fn, 0xFF), (torch.float8_e4m3fnuz, 0x80)])
    def test_stored_nan_stays_nan(self, device, dialect, nan):
        cache = torch.full((1, 1, 576), nan, dtype=torch.uint8, device=device).view(dialect)
        out, _ = decode(filled([[0]], device) | {"kv_cache": cache, "block_table": ints([[0]], device)})
        assert out.isnan().all()

    def test_rope_far_above_the_latent_is_not_clipped(self, device):
        batch = filled([[0.05]], device)
        batch["kv_cache"][1, 0, 512:] = 1
        batch["q"][..., 512] = 1
        batch |= {"kv_cache": (batch["kv_cache"] / 0.003125).to(torch.float8_e4m3fn), "kv_scale": 0.003125}
        assert_rows(decode(batch), [0.05], [1])
