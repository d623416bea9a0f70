"""`bench sharded_prefill` on a tiny layer."""

import json
from dataclasses import replace

import pytest
import torch

from atom_backend.serving import sharding
from atom_backend.tools.bench import merge, runner, sharded, sharded_cases
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import OURS
from atom_backend.tools.bench.sharded_cases import Model, ShardedCase, parse_sharded


@pytest.mark.parametrize(
    ("engine", "model", "packed", "rows_and_heads"),
    [
        ("vllm", "v3.2", False, [(2, 4)]),
        ("sglang", "v3.2", True, [(2, 4), (3, 4)]),
        ("vllm", "v4", True, [(2, 2), (3, 2)]),
    ],
)
def test_each_rank_passes_the_judge_unless_a_pick_is_wrong(device, monkeypatch, engine, model, packed, rows_and_heads):
    monkeypatch.setattr(sharded_cases, "MODELS", {"v3.2": Model(4, 16), "v4": Model(4, 16, 4, 8)})
    monkeypatch.setattr(sharding, "choose", lambda *_: sharding.Shards((0, 2, 5), attention=model == "v3.2"))
    inputs = ShardedCase(engine, model, packed, ranks=2, tokens=5, context=128).build(RandomPool(device), 1)
    ranks = sharded.our_ranks(inputs)
    results = [rank.arrange(*rank.call(0)) for rank in ranks]
    assert [out.shape[:2] for _, _, out in results] == rows_and_heads
    assert all(
        inputs.judge(result, 1.5).passed and rank.modelled_us > 15 for result, rank in zip(results, ranks, strict=True)
    )
    rows, picks, out = results[0]
    assert "best keys" in inputs.judge((rows, picks.clone().copy_(torch.arange(16)), out), 1).detail
    assert not inputs.judge((rows, picks, out.flip(1)), 1).passed


@pytest.mark.parametrize(
    "name", ["vllm v4 bf16 tp8 q8192 kv8k", "vllm v3.2 fp8 tp3 q8192 kv8k", "vllm v4 fp8 tp8 q8192 kv4k"]
)
def test_a_layer_that_no_server_has_is_refused(name):
    with pytest.raises(ValueError, match="expected"):
        parse_sharded(name)


def test_a_modelled_share_is_in_the_time_and_shown_apart(command, graphs, monkeypatch, tmp_path):
    contenders = {OURS: lambda inputs: replace(merge.ours(inputs), modelled_us=30), "stock": merge.ours}
    monkeypatch.setitem(runner.OPS, "merge", replace(merge.MERGE, contenders=contenders))
    result = command("bench", "merge", "--case", "t5 h2 d128", "--json", tmp_path / "rows.jsonl")
    line = json.loads((tmp_path / "rows.jsonl").read_text())
    assert (line[OURS], line["stock"], line["modelled_us"]) == (40, 10, {OURS: 30})
    assert "of which modelled collectives: atom 30" in result.output and "0.25" in result.output
