"""`explain` on launch commands, through SGLang's own parser and resolution of arguments."""

import pytest
import sglang
from typer.testing import CliRunner

from atom_backend.ops.indexer.api import tier_for
from atom_backend.runtime.devices import H100
from atom_backend.runtime.platforms import PLATFORMS
from atom_backend.tools.cli import app
from atom_sglang import stand_ins
from atom_sglang.dry_run import dry_run
from tests.helpers.dry_runs import DENSE, LLAMA, SECRET, checks, explain_here, has_reasons
from tests.helpers.sparse_models import HY_V4_FLASH, write_config

pytestmark = pytest.mark.sglang_on_cpu

EAGLE = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 4"
CHAIN = f"{EAGLE} --speculative-eagle-topk 1"


@pytest.fixture
def explain(tmp_path):
    def explained(name, flags="", platform="sm_90", **changes):
        model = write_config(tmp_path / "model", name, num_nextn_predict_layers=1, **changes)
        with stand_ins.as_if_on(PLATFORMS[platform]):
            return explain_here(dry_run(), f"sglang serve {model} {flags}", tmp_path, platform)

    return explained


def test_v4_gets_the_cache_that_sglang_chooses_for_it(explain):
    data = explain("v4", CHAIN)
    assert [(run["role"], run["cache"]) for run in data["runs"]] == [("target", "fp8"), ("draft", "fp8")]
    assert data["runs"][0]["tiers"] == {"top-k": "Hopper", "sparse attention": "Hopper", "indexer": tier_for(H100, 64)}
    assert checks(data) == {"fp8 cache": "GPU", "MTP drafts": "GPU"} and data["checked_on_gpu"]


def test_dp_attention_divides_the_heads_within_a_group(explain):
    data = explain("v32", "--tp 8 --attn-dp-size 4 --enable-hierarchical-cache", **DENSE)
    assert data["runs"][0]["heads_per_gpu"] == 8
    assert checks(data)["HiCache"] is None and not data["checked_on_gpu"]


def test_another_backends_decode_is_not_called_ours(explain):
    data = explain("v32", "--decode-attention-backend flashmla", **DENSE)
    assert list(data["runs"][0]["tiers"]) == ["prefill"] and data["left_to_engine"][0] == "decode"


def test_a_flag_without_effect_is_named(explain):
    data = explain("v32", "--dsa-decode-backend flashmla_sparse")
    assert data["served"] and data["notes"][0].startswith("--dsa-decode-backend has no effect")


@pytest.mark.skipif(sglang.__version__.startswith("0."), reason="it lacks the model")
def test_hy4_flash_is_served_with_the_drafts_in_its_checkpoint(explain):
    flash = HY_V4_FLASH | {"architectures": ["HYV4FlashForConditionalGeneration"]}
    (run,) = explain("hy4", "--speculative-algorithm DFLY", **flash)["runs"]
    assert (run["family"], run["tiers"]) == ("HY V4 Flash", {"sparse attention": "Hopper"})


def test_every_refusal_is_listed(explain):
    data = explain("v32", f"{EAGLE} --speculative-eagle-topk 2 --kv-cache-dtype fp8_e5m2", v_head_dim=512, **DENSE)
    assert has_reasons(data, "tree drafts", "--kv-cache-dtype fp8_e5m2", "head sizes 192 and 512")


@pytest.mark.parametrize(("platform", "cause"), [("sm_100", "after Hopper"), ("gfx942", "AITER")])
def test_the_gpu_decides_on_a_sparse_model(explain, platform, cause):
    assert has_reasons(explain("v32", platform=platform), cause)


def test_a_draft_without_mla_is_left_to_sglang(explain, tmp_path):
    flags = f"{CHAIN} --speculative-draft-model-path {write_config(tmp_path / 'draft', 'v32', **LLAMA)}"
    assert "the attention of the draft" in explain("v32", flags, **DENSE)["left_to_engine"][0]


def test_a_sparse_models_draft_without_mla_is_served_unless_it_names_atom(explain, tmp_path):
    flags = f"{CHAIN} --speculative-draft-model-path {write_config(tmp_path / 'draft', 'v32', **LLAMA)}"
    named = explain("v32", f"{flags} --speculative-draft-attention-backend atom")
    assert has_reasons(named, "use --speculative-draft-attention-backend triton") and explain("v32", flags)["served"]


@pytest.mark.parametrize(
    ("flags", "message"), [(f"--api-kye {SECRET}", "arguments: --api-kye"), ("--tp 3", "3 ranks do not divide the 16")]
)
def test_what_starts_no_server_is_bad_input(explain, flags, message):
    error = explain("v32", flags, **DENSE)
    assert message in error and SECRET not in error


def test_the_command_prints_a_served_launch(tmp_path):
    words = ["python3", "-m", "sglang.launch_server", "--model-path", write_config(tmp_path, "glm"), "--tp", "2"]
    result = CliRunner().invoke(app, ["explain", "--gpu", "H20", "--", *words, "--api-key", SECRET])
    assert result.exit_code == 0 and result.output.startswith(f"Served: {tmp_path} in SGLang"), result.output
    assert "4 heads a GPU" in result.output and "sparse attention  Hopper kernels" in result.output
    assert "unmeasured on H20" in result.output and SECRET not in result.output
