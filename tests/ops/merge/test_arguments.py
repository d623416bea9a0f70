"""Wrong arguments get an error that names them, before anything is written."""

import pytest
import torch

from atom_backend import merge_states

FP8 = torch.float8_e4m3fn
WRONG = [
    (lambda a: {"out_a": None}, TypeError, "out_a must be a tensor"),
    (lambda a: {"out_a": a["out_a"][0]}, ValueError, r"out_a has shape \[4, 16\]"),
    (lambda a: {"out_a": a["out_a"].double()}, TypeError, "out_a has dtype torch.float64"),
    (lambda a: {"out_a": a["out_a"][:, :0]}, ValueError, "head count is 0"),
    (lambda a: {"out_a": a["out_a"].repeat(1, 1, 200)}, ValueError, "head size is 3200; supported: 1 to 2048"),
    (lambda a: {"out_b": a["out_b"][:3]}, ValueError, r"out_b has shape \[3, 4, 16\]; expected \[4, 4, 16\]"),
    (lambda a: {"out_b": a["out_b"].bfloat16()}, TypeError, "out_b has dtype torch.bfloat16"),
    (lambda a: {"out_b": a["out_b"].to("meta")}, ValueError, "out_b is on meta"),
    (lambda a: {"lse_a": a["lse_a"].half()}, TypeError, "lse_a has dtype torch.float16"),
    (lambda a: {"lse_b": a["lse_b"][:, :2]}, ValueError, r"lse_b has shape \[4, 2\]"),
    (lambda a: {"tokens_with_context": 5}, ValueError, "tokens_with_context is 5; supported: 0 to 4"),
    (lambda a: {"tokens_with_context": -1}, ValueError, "tokens_with_context is -1"),
    (lambda a: {"tokens_with_context": 2.0}, TypeError, "tokens_with_context must be an integer"),
    (lambda a: {"out_scale": 0.0}, ValueError, "out_scale is 0.0; it must be positive"),
    (lambda a: {"out_scale": a["lse_a"][0]}, ValueError, r"out_scale has shape \[4\]"),
    (lambda a: {"out_scale": 1.0}, TypeError, "out has dtype torch.float16; supported: torch.float8_e4m3fn"),
    (lambda a: {"out": a["out"].to(FP8)}, ValueError, "needs out_scale"),
    (lambda a: {"out": a["out"][:1].expand(4, 4, 16)}, ValueError, "expanded view"),
    (lambda a: {"out": a["out_a"].transpose(0, 1)}, ValueError, "out .* starts where out_a"),
    (lambda a: {"out": a["out_b"].view(FP8)[..., :16], "out_scale": 1.0}, ValueError, "out .* starts where out_b"),
    (lambda a: {"out_lse": a["lse_b"].T}, ValueError, "out_lse .* starts where lse_b"),
    (lambda a: {"out_lse": a["lse_a"], "return_lse": False}, ValueError, "return_lse=False"),
]


@pytest.mark.parametrize(("change", "error", "message"), WRONG, ids=[case[2] for case in WRONG])
def test_wrong_argument(device, change, error, message):
    arguments = {name: torch.ones(4, 4, 16, dtype=torch.float16, device=device) for name in ("out_a", "out_b")}
    arguments |= {name: torch.zeros(4, 4, device=device) for name in ("lse_a", "lse_b")}
    arguments["out"] = torch.zeros_like(arguments["out_a"])
    with pytest.raises(error, match=message):
        merge_states(**arguments | change(arguments))
    assert not arguments["out"].any()
