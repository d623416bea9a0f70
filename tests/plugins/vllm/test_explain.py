"""`explain` and `warmup` on launch commands, through vLLM's own parser, configuration and selector."""

import json
import os
from unittest import mock

import pytest
from typer.testing import CliRunner

from atom_backend.tools import warmup
from atom_backend.tools.cli import app
from atom_vllm.dry_run import dry_run
from tests.helpers.dry_runs import DENSE, LLAMA, SECRET, ask_here, checks, explain_here, has_reasons
from tests.helpers.sparse_models import write_config
from tests.plugins.vllm import without_gpu

MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


@pytest.fixture
def explain(tmp_path):
    def explained(name, flags="", variables="", platform="sm_90", **changes):
        model = write_config(tmp_path / "model", name, num_nextn_predict_layers=1, **changes)
        return explain_here(dry_run(), f"{variables} vllm serve {model} {flags}", tmp_path, platform)

    return explained


def test_a_dense_model_with_the_servers_own_flags_and_no_tokenizer(explain):
    data = explain("v32", f"--port 1 --reasoning-parser deepseek_r1 --kv-cache-dtype fp8 {MTP}", **DENSE)
    assert [run["role"] for run in data["runs"]] == ["target", "draft"]
    assert data["runs"][0]["tiers"] == {"decode": "Hopper", "prefill": "Hopper", "merge": "Hopper"}
    assert checks(data) == {"fp8 cache": "GPU", "MTP drafts": "GPU"} and data["checked_on_gpu"]


@pytest.mark.parametrize(
    ("flags", "variables", "rounds"),
    [("", "", True), ("-tp 2", "", False), (f"-tp 2 {MTP}", "", True), ("", "ATOM_FP8_QUERIES=0", False)],
)
def test_rounded_queries_are_named_above_32_rows(explain, flags, variables, rounds):
    data = explain("v32", f"--kv-cache-dtype fp8 {flags}", variables, num_attention_heads=64, **DENSE)
    assert ("Queries rounded to fp8" in checks(data)) == rounds


def test_a_feature_that_no_gpu_has_checked_is_named(explain):
    data = explain("v4", "--kv-cache-dtype fp8 -tp 2 -pp 2")
    assert data["runs"][0]["heads_per_gpu"] == 8
    assert list(data["runs"][0]["tiers"]) == ["top-k", "sparse attention", "indexer"]
    assert checks(data)["Pipeline parallelism"] is None and not data["checked_on_gpu"]


@pytest.mark.parametrize("choice", [{"variables": "ATOM_KERNELS=portable"}, {"platform": "sm_80"}])
def test_the_tier_follows_the_setting_and_the_gpu(explain, choice):
    data = explain("v32", **choice, **DENSE)
    assert set(data["runs"][0]["tiers"].values()) == {"portable"} and not data["checked_on_gpu"]


def test_what_the_command_leaves_to_vllm(explain, tmp_path):
    draft = {"method": "draft_model", "model": write_config(tmp_path / "draft", "v32", **LLAMA)}
    flags = f"--speculative-config '{json.dumps(draft | {'num_speculative_tokens': 1})}'"
    data = explain("v32", f"{flags} -ac.mla_prefill_backend FLASH_ATTN", **DENSE)
    assert len(data["runs"]) == 1 and "prefill" not in data["runs"][0]["tiers"]
    assert data["left_to_engine"][:2] == ["prefill", "the attention of the draft, LlamaForCausalLM"]


def test_refusals_of_the_model_the_layer_and_vllms_validation_come_together(explain):
    data = explain("v32", "--block-size 8 --kv-cache-dtype fp8_e5m2", v_head_dim=512, **DENSE)
    assert has_reasons(data, "block size is 8", "--kv-cache-dtype fp8_e5m2", "head sizes 192 and 512")
    assert not data["runs"]


def test_a_sparse_layer_is_validated_against_the_sparse_backend(explain):
    assert has_reasons(explain("v32", "--block-size 32", platform="sm_100"), "multiples of 64", "after Hopper")
    assert explain("v32", "--block-size 64")["served"]


def test_a_model_without_mla_is_refused(explain):
    assert has_reasons(explain("v32", **LLAMA), "runs LlamaForCausalLM without any")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--api-kye {SECRET} --tokn={SECRET}", "unrecognized arguments: --api-kye --tokn"),
        (f"--hf-token {SECRET} --max-model-len 99999999", "max_model_len"),
        (f"""--kv-transfer-config '{{"kv_role": 3, "password": "{SECRET}"}}'""", "--kv-transfer-config"),
    ],
)
def test_what_vllm_rejects_anyway_is_bad_input_and_quotes_no_secret(explain, flags, message):
    error = explain("v32", flags)
    assert "without atom too" in error and message in error
    assert SECRET[:6] not in error and SECRET[-6:] not in error


def test_a_command_that_leaves_atom_no_layer_is_refused(explain):
    flags = """-ac '{"backend_per_kind": {"mla_attention": "TRITON_MLA"}}'"""
    assert has_reasons(explain("v32", flags, **DENSE), "every MLA layer another backend")


def test_warmup_builds_what_the_command_needs(tmp_path):
    line = f"XDG_CACHE_HOME={tmp_path} TRITON_CACHE_DIR={tmp_path}/triton VLLM_BATCH_INVARIANT=1 vllm serve"
    line += f" {write_config(tmp_path, 'v32', num_nextn_predict_layers=1, **DENSE)} -tp 4 --kv-cache-dtype fp8 {MTP}"
    here = mock.patch.object(warmup, "ask_engine", lambda *asked: ask_here(dry_run(), *asked, tmp_path))
    with mock.patch.dict(os.environ), here, mock.patch.object(warmup, "build_kernels") as build:
        result = CliRunner().invoke(app, ["warmup", "--gpu", "h200", "--", line])
    assert result.exit_code == 0 and f"{tmp_path}/triton" in result.output, result.output
    built = [(call.args[0].is_draft, call.args[0].fp8_cache, *call.args[1:5]) for call in build.call_args_list]
    assert built == [(False, True, 4, 4, 0, True), (True, True, 4, 4, 0, True)]


@pytest.mark.parametrize(("name", "flags"), [("v41", ""), ("glm53", MTP), ("hy4", MTP)], ids=["v41", "glm53", "hy4"])
def test_the_newer_sparse_models_and_their_drafts_are_served_on_hoppers_kernels(explain, name, flags):
    without_gpu.allow_vision_imports()
    runs = explain(name, flags)["runs"]
    assert [run["tiers"]["sparse attention"] for run in runs] == ["Hopper"] * (2 if flags else 1)
