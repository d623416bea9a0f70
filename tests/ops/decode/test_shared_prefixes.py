"""Requests that share pages are found on the device, and get the answers that they would get alone."""

import random

import pytest
import torch

from atom_backend import DecodePlan, mla_decode
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.decode.sharing.bundler import Bundler
from atom_backend.ops.decode.tuning.lookup import merge, shipped_tables
from atom_backend.ops.decode.warmup import warm_up_decode
from atom_backend.runtime.devices import H100
from atom_backend.tools.bench.prefix_cases import parse_shared_prefix
from tests.helpers.common import assert_attention_close, new_builds
from tests.ops.decode.batches import assert_near_in_fp8, decode, ints
from tests.ops.decode.forests import (
    assert_shared_matches_reference,
    bundles_of,
    forest,
    random_paths,
    sharing_plan,
    update,
)

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def group(name, prefix, owns):
    return [[(name, prefix), ((name, number), own)] for number, own in enumerate(owns)]


def tiles_of(bundles):
    return sorted((sorted(requests), tiles) for requests, tiles in bundles)


def test_groups_are_found_in_any_order_among_strangers(device, tier):
    a, b = group("a", 256, [1, 64, 65]), group("b", 128, [70, 3])
    batch = forest([a[0], b[0], [("alone", 100)], a[1], b[1], a[2]], device)
    batch["sink"] = torch.randn(16, device=device) + 6
    assert tiles_of(assert_shared_matches_reference(batch)) == [
        ([0, 3, 5], 4 + 1 + 1 + 2),
        ([1, 4], 2 + 2 + 1),
        ([2], 2),
    ]


def test_a_tree_loads_each_of_its_tiles_once(device, tier):
    paths = [[("system", 128), (f"document {each % 2}", 192), (each, 5)] for each in range(4)]
    assert tiles_of(assert_shared_matches_reference(forest(paths, device))) == [([0, 1, 2, 3], 2 + 2 * 3 + 4)]


def test_bundles_end_where_that_repeats_the_least(device):
    """Two documents of three requests each: a bundle of four would load a document twice."""
    paths = [[("system", 64), (f"document {each % 2}", 640), (each, 5)] for each in range(6)]
    plan = sharing_plan(forest(paths, device))
    assert tiles_of(bundles_of(plan, 6)) == [([0, 2, 4], 14), ([1, 3, 5], 14)]


@pytest.mark.parametrize(
    ("requests", "heads", "size"), [pytest.param(1024, 16, 4, marks=pytest.mark.gpu), (27, 4, 8), (7, 32, 2)]
)
def test_a_large_group_fills_its_bundles(device, requests, heads, size):
    batch = forest(group("a", 128, [1] * requests), device, heads=heads, page_size=32, latent=32)
    bundles = bundles_of(sharing_plan(batch), requests)
    assert [len(members) for members, _ in bundles[:-1]] == [size] * (-(-requests // size) - 1)
    assert sorted(request for members, _ in bundles for request in members) == list(range(requests))


@pytest.mark.parametrize("seed", range(8))
def test_random_forests(device, tier, seed):
    draw, on_gpu = random.Random(seed), device.type == "cuda"
    heads, new_tokens = [(16, 1), (8, 4), (12, 1), (16, 2), (3, 2), (8, 1), (20, 1), (8, 2)][seed]
    page_size, requests = [64, 1, 16, 256, 48][seed % 5], draw.randint(40, 150) if on_gpu else draw.randint(5, 7)
    paths = random_paths(draw, requests, page_size, 3000 if on_gpu else 150, least_own=new_tokens)
    paths += group("pair", 768 if page_size in (48, 256) else 128, [new_tokens, 9])
    if seed % 3 == 1:
        new_tokens = [new_tokens, *(draw.randint(0, new_tokens) for _ in paths[1:-2]), 1, 1]
    dtypes = {"dtype": BF16 if seed % 2 else FP16, "kv_dtype": FP8 if seed % 4 >= 2 else None}
    latent = 512 if on_gpu and seed else 256
    batch = forest(paths, device, heads=heads, new_tokens=new_tokens, page_size=page_size, latent=latent, **dtypes)
    batch |= {"causal": seed != 3, "sink": torch.randn(heads, device=device) + 6 if seed % 2 else None}
    if page_size == 1:  # as SGLang's table is
        rows = torch.randperm(len(paths), device=device)
        batch |= {"block_table": batch["block_table"][rows.argsort()], "table_rows": rows.int()}
    assert assert_shared_matches_reference(batch)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "new_tokens"), [(16, 1), (16, 2), (32, 1)])
def test_fp8_arithmetic(device, heads, new_tokens):
    """vLLM rounds the queries of all steps alike, and a draft's have few enough rows to share."""
    paths = group("a", 4096, range(2, 40)) + group("b", 1024, [70, 3])
    batch = forest(paths, device, heads=heads, new_tokens=new_tokens, latent=512, kv_dtype=FP8)
    plan = sharing_plan(batch)
    assert_near_in_fp8(batch, plan=plan)
    assert bundles_of(plan, len(paths))


def test_tables_that_agree_only_in_part(device, tier):
    """The same first and last pages with another between, at the places that bisection tries and at others."""
    paths = [[(page if page != other else "other", 64) for page in range(6)] for other in (None, 1, 2, 4, None)]
    batch = forest([[*path, (f"own {each}", 2)] for each, path in enumerate(paths)], device)
    assert_shared_matches_reference(batch)
    paths = [[(page if page != other else "other", 1) for page in range(200)] for other in (None, 70, None)]
    bundles = assert_shared_matches_reference(forest(paths, device, page_size=1))
    assert sum(tiles for _, tiles in bundles) >= 4 + 1 + 3  # the second shares one tile


def test_lengths_that_end_inside_the_shared_pages_stale_entries_and_padding(device, tier):
    batch = forest(group("a", 320, [9, 9, 9, 9, 9, 9]), device, heads=8, new_tokens=2)
    batch["seq_lens"] = ints([329, 129, 0, 200, -4, 128], device)  # the new tokens of 129 and 128 lie in tile 1
    assert tiles_of(assert_shared_matches_reference(batch)) == [([0, 1, 3, 5], 10), ([2], 1), ([4], 1)]


@pytest.mark.parametrize("kv_dtype", [FP16, FP8])
def test_one_requests_nan_stays_out_of_the_others(device, tier, kv_dtype):
    batch = forest(group("a", 128, [30, 30, 30, 30]), device, kv_dtype=kv_dtype)
    want = decode_reference(**batch)
    cache = batch["kv_cache"].float()
    cache[batch["block_table"][1, 2], 7, 5] = torch.nan
    batch["kv_cache"], batch["q"][2, 3, 0] = cache.to(kv_dtype), torch.nan
    out, lse = decode(batch, plan=sharing_plan(batch))
    assert_attention_close(out[[0, 3]], lse[[0, 3]], want[0][[0, 3]], want[1][[0, 3]])
    assert out[1].isnan().any(-1).all()


def test_a_plan_follows_the_table_from_step_to_step_and_builds_nothing(device, tier):
    shared = forest(group("a", 192, [5, 5, 5]), device)
    apart = shared | {"block_table": shared["block_table"][:, [3]].expand(-1, 4), "seq_lens": ints([5] * 3, device)}
    plan = sharing_plan(apart)
    warm_up_decode(plan, dtype=FP16, rope_dim=64)
    with new_builds() as built:
        for batch, is_bundled in (shared, True), (apart, False), (shared, True):
            update(plan, batch)
            assert_attention_close(*decode(batch, plan=plan), *decode_reference(**batch))
            assert (bundles_of(plan, 3) is not None) == is_bundled
        plan.update(shared["seq_lens"])  # without a table
        assert_attention_close(*decode(shared, plan=plan), *decode_reference(**shared))
        assert bundles_of(plan, 3) is None
    assert not built


def test_a_call_may_see_longer_lengths_than_its_plan(device, tier):
    batch = forest(group("a", 128, [70, 130]), device)
    plan = sharing_plan(batch | {"seq_lens": batch["seq_lens"] - 66})
    assert bundles_of(plan, 2)
    assert_attention_close(*decode(batch, plan=plan), *decode_reference(**batch))


def test_sharing_is_taken_only_where_the_tables_costs_say_that_it_pays(device):
    def is_bundled(prefix, own, heads=16, **settings):
        batch = forest(group("a", prefix, [own] * 8), device, heads=heads, page_size=1024, latent=32)
        return bundles_of(sharing_plan(batch, costs=None, **settings), 8) is not None

    assert is_bundled(65536, 1024)
    assert not is_bundled(1024, 8192)
    assert not is_bundled(65536, 1024, heads=64)
    assert not is_bundled(65536, 1024, batch_invariant=True)
    assert not is_bundled(65536, 1024, num_splits=2)


@pytest.mark.parametrize(
    ("name", "pays"),
    [
        ("fp8 h16 q1 forest33", False),
        ("fp8 h16 q1 forest41", True),
        ("bf16 h8 q1 forest84", False),
        ("bf16 h16 q1 forest0", True),
        ("bf16 h16 q1 1x32 prefix16384 own16384", True),
    ],
)
def test_the_shipped_costs_choose_what_was_faster_on_an_h200(device, name, pays):
    case = parse_shared_prefix(name)
    tuning = merge(shipped_tables(H100).values(), H100, case.kv_format == "fp8")
    bundler = Bundler(int(name.split()[1][1:]), 1, H100.sm_count, tuning.sharing[16], 0, device)
    lengths = ints(case.lengths, device)
    bundler.bundle(lengths, lengths, 1, case._page_numbers(device)[0].int(), None, case.page_size)
    assert bool(bundler.bundled_requests) == pays


def test_a_request_with_more_tokens_than_planned_turns_sharing_off(device, tier):
    batch = forest(group("a", 128, [9, 9]), device, new_tokens=[1, 5])
    assert assert_shared_matches_reference(batch, max_seqlen_q=1) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_size": None}, "page_size"),
        ({"page_size": 0}, "page_size"),
        ({"block_table": None}, "without block_table"),
        ({"block_table": torch.zeros(1, 4, dtype=torch.int32)}, "block_table has 1 rows"),
        ({"block_table": torch.zeros(2, 4)}, "block_table"),
    ],
)
def test_a_bad_table_is_named(device, changes, message):
    plan = DecodePlan(max_requests=2, heads=16, device=device, share_prefixes=True)
    arguments = {"block_table": torch.zeros(2, 4, dtype=torch.int32), "page_size": 64} | changes
    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        plan.update(ints([5, 5], device), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [BF16, FP8])
def test_a_graph_captured_without_sharing_is_right_and_repeatable_with_any(device, tier, kv_dtype):
    batches = [random_paths(random.Random(seed), 48, 64, 6000) for seed in range(3)]
    named = [[((seed, name), tokens) for name, tokens in path] for seed, paths in enumerate(batches) for path in paths]
    everyone = forest(named, device, dtype=BF16, kv_dtype=kv_dtype, latent=512)
    batch = everyone | {"q": everyone["q"][:48], "seq_lens": ints([1] * 48, device)}
    batch["block_table"] = torch.ones_like(everyone["block_table"][:48])
    plan = sharing_plan(batch)
    mla_decode(**batch, plan=plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        update(plan, batch)
        out, lse = mla_decode(**batch, plan=plan)
    for first in (0, 48, 96):
        for name in ("block_table", "seq_lens"):
            batch[name].copy_(everyone[name][first : first + 48])
        graph.replay()
        assert bundles_of(plan, 48)
        assert_attention_close(out, lse, *decode_reference(**batch))
        once = out.clone()
        for _ in range(5):
            graph.replay()
            assert torch.equal(out, once)


@pytest.mark.gpu
@pytest.mark.parametrize(("latent", "rope"), [(256, 64), (256, 0), (512, 0)])
def test_long_own_keys_of_other_widths(device, tier, latent, rope):
    batch = forest(group("a", 1024, [20_000] * 4), device, dtype=BF16, latent=latent)
    batch |= {name: batch[name][..., : latent + rope].contiguous() for name in ("q", "kv_cache")}
    assert assert_shared_matches_reference(batch)


@pytest.mark.parametrize(
    ("heads", "dtype", "page_size"), [(16, BF16, 64), (8, BF16, 1), (32, BF16, 64), (12, FP16, 64)]
)
def test_long_own_keys_may_raise_the_max_or_be_broken(device, tier, heads, dtype, page_size):
    own = 40_000 if device.type == "cuda" else 600  # so that a split has several tiles
    paths = group("a", 1024, [own, own + 64 - own % 64, own + 7, 70])
    batch = forest(paths, device, heads=heads, dtype=dtype, page_size=page_size, latent=512)
    cache, table = batch["kv_cache"], batch["block_table"]
    keys = torch.arange(1200, 1024 + own, 333, device=device)
    cache[table[1, keys // page_size], keys % page_size] *= 8
    assert assert_shared_matches_reference(batch)
    expected = [part[1:] for part in decode_reference(**batch)]
    cache[table[0, keys // page_size], keys % page_size, 5] = torch.where(keys % 2 > 0, -torch.inf, torch.nan).to(dtype)
    assert_attention_close(*(part[1:] for part in decode(batch, plan=sharing_plan(batch))), *expected)
