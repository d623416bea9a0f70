"""What only a fresh process shows: the entry point, spawning, a server that did not choose us, and two ranks."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from atom_backend.tools.accuracy.models import write_model
from atom_backend.tools.cli import app
from atom_vllm import names
from tests.helpers import sparse_models
from tests.helpers.dry_runs import SECRET, has_reasons
from tests.helpers.selection import in_full
from tests.plugins.vllm.worker import engine_config

PRELUDE = "from tests.plugins.vllm import without_gpu; without_gpu.install()\n"


def run(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    root, environment = Path(__file__).parents[3], os.environ | environment
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_a_spawned_worker_can_unpickle_its_configuration_before_plugins_load(model, tmp_path):
    config = engine_config(model)
    names.choose_prefill(config.attention_config)
    (tmp_path / "config").write_bytes(pickle.dumps(config))
    code = """
import pickle, sys, vllm.plugins
attention = pickle.load(open(sys.argv[1], "rb")).attention_config
assert not vllm.plugins.plugins_loaded
vllm.plugins.load_general_plugins()
assert attention.backend is type(attention.backend)["ATOM"]
print(attention.backend.get_class().__name__, attention.mla_prefill_backend.get_class().__name__)
"""
    assert "AtomBackend AtomPrefill" in run(PRELUDE + code, tmp_path / "config")


def test_the_entry_point_loads_twice_with_no_kernel_and_no_gpu():
    """With no stand-in for the hardware: vLLM as it imports on this machine."""
    run("""
import sys, torch, vllm.plugins
from importlib.metadata import entry_points
from vllm.v1.attention.backends.registry import AttentionBackendEnum

vllm.plugins.load_general_plugins()
member = AttentionBackendEnum["ATOM"]
entry_points(group="vllm.general_plugins")["atom_backend"].load()()
assert AttentionBackendEnum["ATOM"] is member
ours = {name for name in sys.modules if name.startswith("atom_backend.") and ".serving" not in name}
assert ours <= {"atom_backend.envs"} | {f"atom_backend.runtime{part}" for part in ("", ".devices", ".platforms")}, ours
assert not torch.cuda.is_initialized()
""")


def test_a_stock_layer_keeps_vllms_merge_and_prefill(model):
    code = """
import logging, sys
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention
from tests.plugins.vllm.worker import DTYPE, engine_config

config = engine_config(sys.argv[1], attention_backend="TRITON_MLA")
with set_current_vllm_config(config):
    mla_attention.get_attn_backend(576, DTYPE, "auto", use_mla=True)
    assert mla_attention.get_mla_prefill_backend(config).get_name() != "ATOM"
assert "atom_vllm.patches" in sys.modules and "atom_vllm.attention" not in sys.modules
assert mla_attention.merge_attn_states.__module__.startswith("vllm.")
assert logging.getLogger("atom_backend").parent is logging.root
"""
    run(PRELUDE + code, model)


def test_the_plugin_stands_aside_on_a_release_that_it_cannot_patch():
    output = run("""
import vllm.plugins
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

del selector._cached_get_attn_backend
vllm.plugins.load_general_plugins()
assert "ATOM" not in AttentionBackendEnum.__members__
""")
    assert "atom is unavailable" in output and "_cached_get_attn_backend is missing" in output


def run_two_ranks(module, *arguments, ranks=2):
    """Always on the CPU, where two ranks need no second GPU."""
    code = PRELUDE + f"import sys; from tests.plugins.vllm.{module} import serve; serve(*sys.argv[1:])"
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda rank: run(code, *arguments, rank, **on_cpu), range(ranks)))
    assert all("every row is right" in output for output in outputs)


def test_two_context_parallel_ranks_combine_by_our_lse(model, tmp_path):
    run_two_ranks("context_parallel", model, tmp_path)


def test_two_ranks_share_a_sparse_prefills_tokens_unless_that_is_turned_off(tmp_path):
    run_two_ranks("sharded_prefill", tmp_path)


def test_explain_takes_a_quoted_line_with_a_config_file(tmp_path):
    model = sparse_models.write_config(tmp_path / SECRET, "v32")
    (tmp_path / "serve.yaml").write_text(f"api-key: {SECRET}\nblock_size: 32\n")
    line = f"VLLM_BATCH_INVARIANT=0 vllm serve {model} \\\n --config {tmp_path}/serve.yaml --dtype float16"
    result = CliRunner().invoke(app, ["explain", "--gpu", "h200", "--json", "--", line])
    assert result.exit_code == 1 and SECRET not in result.output, result.output
    data = json.loads(result.stdout)
    assert (data["format"], data["gpu"], data["model"]) == ("atom-explain/1", "H200", f"{tmp_path}/***")
    assert has_reasons(data, "block size is 32", "use --dtype bfloat16")


def test_two_context_parallel_ranks_combine_their_picks_by_our_lse(tmp_path):
    run_two_ranks("sparse_context_parallel", tmp_path)


@pytest.mark.parametrize("ranks", [2, in_full(4)])
def test_ranks_divide_a_sparse_prompt_with_whole_caches_and_with_shares(tmp_path, ranks):
    run_two_ranks("prefill_context_parallel", tmp_path, ranks, ranks=ranks)


@pytest.mark.full
def test_two_pipeline_stages_serve_a_layer_each(tmp_path):
    run_two_ranks("pipeline", write_model("v3-tiny", tmp_path / "model"), tmp_path)
