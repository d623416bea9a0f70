"""The training benchmark's cases and judge."""

import pytest
import torch

from atom_backend.tools.bench import training
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.measure import Row


def test_the_judge_names_a_wrong_result(device, monkeypatch):
    monkeypatch.setattr(training, "_SCORES_AT_ONCE", 2 * 20 * 7)  # the reference then takes three steps
    inputs = training.parse_training("h2/1 d64 2x20").build(RandomPool(device), copies=1)
    outputs = training.ours(inputs).call(0)
    assert inputs.judge(outputs, 1.0).passed
    assert not inputs.judge(outputs[:4], 1.0).passed  # as if there had been no sink
    for place, name in enumerate(("output", "q's", "k's", "v's", "the sink's")):
        for factor in (1.1, torch.nan):
            verdict = inputs.judge([*outputs[:place], outputs[place] * factor, *outputs[place + 1 :]], 1.0)
            assert not verdict.passed and verdict.detail.startswith(name)


def test_a_name_gives_the_shape():
    assert training.parse_training("h8/2 d192/128 3x2k") == training.TrainingCase(8, 2, 192, 128, 3, 2048)
    assert training.parse_training("h16 d128 1x1k").flops == 7 * 2 * 16 * 128 * 1024**2 / 2
    with pytest.raises(ValueError, match="3 KV heads must divide the 8"):
        training.parse_training("h8/3 d64 1x5")


def test_the_ratio_leaves_out_attention_without_a_sink():
    name, times_us = "h16 d128 1x1k", {"atom": 100, "flex": 150, "sdpa_cudnn": 50, "sdpa_flash": 120}
    assert Row(training.TRAINING, name, training.parse_training(name), times_us).ratio == 1.5
