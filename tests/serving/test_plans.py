"""The plans that both plugins keep for a layer."""

import dataclasses

import pytest
import torch

from atom_backend import envs
from atom_backend.runtime import devices
from atom_backend.serving import plans, scratch


@pytest.fixture
def layer_plans(device, monkeypatch):
    monkeypatch.setattr(scratch, "_buffers", {})
    return plans.DecodePlans(plans.DecodeShape(8, 128, 1, 16, 512, 64, torch.bfloat16, torch.bfloat16, False, device))


def test_a_step_gets_the_narrowest_plan_that_fits(layer_plans):
    assert [layer_plans.for_query_len(length).state.max_seqlen_q for length in (1, 2, 3, 4, 5, 128)] == [
        1,
        2,
        4,
        4,
        128,
        128,
    ]


def test_all_share_one_buffer(layer_plans):
    assert len({layer_plans.for_query_len(length).state.partial_out.data_ptr() for length in (1, 2, 4, 128)}) == 1


@pytest.mark.parametrize(
    ("kernels", "latent", "tile_rows"), [("auto", 512, 16), ("portable", 512, 64), ("auto", 128, 64)]
)
def test_an_invariant_step_gets_a_narrow_tile_only_from_the_hopper_tier(monkeypatch, kernels, latent, tile_rows):
    monkeypatch.setattr(scratch, "_buffers", {})
    monkeypatch.setenv("ATOM_KERNELS", kernels)
    shape = plans.DecodeShape(8, 8192, 1, 16, latent, 64, torch.bfloat16, torch.bfloat16, True, torch.device("cpu"))
    with devices.building_for(devices.H100):
        assert plans.DecodePlans(shape).for_query_len(1).state.layout.tile_rows == tile_rows


@pytest.mark.parametrize(
    ("setting", "heads", "query_len", "changes", "rounds"),
    [
        ("", 16, 4, {}, True),
        ("", 128, 1, {}, True),
        ("", 16, 3, {}, True),
        ("", 11, 3, {}, True),
        ("", 16, 2, {}, False),
        ("1", 16, 1, {}, True),
        ("0", 128, 4, {}, False),
        ("", 128, 1, {"batch_invariant": True}, False),
        ("1", 128, 1, {"dtype": torch.float16}, False),
        ("1", 128, 1, {"kv_dtype": torch.bfloat16}, False),
    ],
)
def test_queries_are_rounded_above_32_rows_over_an_fp8_cache(monkeypatch, setting, heads, query_len, changes, rounds):
    monkeypatch.setenv("ATOM_FP8_QUERIES", setting)
    dtypes = torch.bfloat16, torch.float8_e4m3fn
    shape = plans.DecodeShape(8, 128, query_len, heads, 512, 64, *dtypes, False, torch.device("cpu"))
    with devices.building_for(devices.H100):
        assert plans.rounds_queries(dataclasses.replace(shape, **changes)) == rounds


def test_a_misspelt_setting_is_named(monkeypatch):
    monkeypatch.setenv("ATOM_FP8_QUERIES", "yes")
    with pytest.raises(ValueError, match="ATOM_FP8_QUERIES is 'yes'"):
        envs.FP8_QUERIES.get()


@pytest.mark.parametrize(
    ("setting", "prefix_caching", "invariant", "shares"),
    [("1", True, False, True), ("0", True, False, False), ("1", False, False, False), ("1", True, True, False)],
)
def test_prefixes_are_shared_only_with_prefix_caching_and_the_setting(
    monkeypatch, setting, prefix_caching, invariant, shares
):
    monkeypatch.setattr(scratch, "_buffers", {})
    monkeypatch.setenv(envs.SHARE_PREFIXES.name, setting)
    dtype, cpu = torch.bfloat16, torch.device("cpu")
    shape = plans.DecodeShape(8, 128, 1, 16, 512, 64, dtype, dtype, invariant, cpu, prefix_caching=prefix_caching)
    with devices.building_for(devices.H100):
        assert (plans.DecodePlans(shape).for_query_len(1).state.bundler is not None) == shares
