"""What a launch offers and refuses, through SGLang's own plugin loader, parser and resolution of arguments."""

import json
import logging
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args

from atom_backend.runtime.devices import H100
from atom_backend.serving import support
from atom_backend.serving.engine import ContractError
from atom_sglang import config, contract, registries
from atom_sglang.support import SUPPORT
from tests.plugins.sglang import without_gpu

pytestmark = pytest.mark.sglang_on_cpu

ATOM = "--attention-backend atom"
EAGLE = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 4"
CHAIN = f"{EAGLE} --speculative-eagle-topk 1"
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "head_dim": 64, "num_nextn_predict_layers": 0}


def write_config(model, folder, **changes):
    entries = json.loads((model.folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(entries | changes))
    return str(folder)


def resolve(model, flags):
    arguments = prepare_server_args(["--model-path", model, "--device", "cpu", *shlex.split(flags)])
    arguments.resolve_once()
    return arguments


@pytest.fixture
def launch(small_model, tmp_path):
    load_plugins()
    return lambda flags, **changes: resolve(write_config(small_model, tmp_path, **changes), flags)


def test_the_entry_point_loads_twice_with_no_kernel():
    code = """
from tests.plugins.sglang import without_gpu
without_gpu.install()
import sys, sglang.srt.plugins, atom_sglang
from sglang.srt.arg_groups.choices import ATTENTION_BACKEND_CHOICES
sglang.srt.plugins.load_plugins()
assert ATTENTION_BACKEND_CHOICES.count("atom") == 1
atom_sglang.register()
assert ATTENTION_BACKEND_CHOICES.count("atom") == 1
ours = {name for name in sys.modules if name.startswith("atom_backend.") and ".serving" not in name}
assert ours <= {"atom_backend.envs"} | {f"atom_backend.runtime{part}" for part in ("", ".devices", ".platforms")}, ours
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flag", ["attention-backend", "prefill-attention-backend", "decode-attention-backend"])
def test_each_flag_takes_the_name_and_keeps_it(launch, flag):
    resolved = resolved_view(launch(f"--{flag} atom"))
    assert getattr(resolved, flag.replace("-", "_")) == "atom"
    assert resolved.page_size == 1


@pytest.mark.parametrize(
    ("flags", "kernels", "backends"),
    [
        (ATOM, "decode prefill", None),
        (f"{ATOM} --decode-attention-backend flashmla", "prefill", "atom for prefill, flashmla for decode"),
        (f"{ATOM} --prefill-attention-backend triton", "decode", "triton for prefill, atom for decode"),
        (
            f"--attention-backend triton --decode-attention-backend atom {CHAIN}",
            "decode",
            "triton for prefill, atom for decode, triton for verification",
        ),
        (
            f"{ATOM} --decode-attention-backend triton {CHAIN} --speculative-attention-mode decode",
            "prefill",
            "atom for prefill, triton for decode, triton for verification",
        ),
        (
            f"{ATOM} {CHAIN} --speculative-draft-attention-backend triton",
            "decode prefill",
            "atom for prefill, atom for decode, atom for verification, triton for the draft model",
        ),
    ],
)
def test_the_log_names_what_runs_each_step(launch, caplog, flags, kernels, backends):
    arguments = launch(flags)
    support._log_once.cache_clear()
    logging.getLogger().addHandler(caplog.handler)  # SGLang's parser has removed it
    with caplog.at_level(logging.INFO, "atom_backend"):
        SUPPORT.admit(config.describe(arguments, config.target_model(arguments)), H100)
    assert re.findall(r"Hopper (\w+)", caplog.text) == kernels.split()
    assert re.findall("attention backends: (.*)", caplog.text) == ([backends] if backends else [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-deterministic-inference --prefill-attention-backend flashinfer", "not batch-invariant"),
        (f"{EAGLE} --speculative-eagle-topk 2", "tree drafts; use --speculative-eagle-topk 1"),
        (f"{EAGLE} --speculative-eagle-topk 2 --page-size 16", "tree drafts"),
        (f"{EAGLE} --speculative-eagle-topk 1 --enable-multi-layer-eagle", "drop --enable-multi-layer-eagle"),
        ("--speculative-algorithm NGRAM", "NGRAM, whose drafts are trees at any breadth; drop the --speculative-"),
        ("--speculative-algorithm UNO", "--speculative-algorithm UNO"),
        ("--kv-cache-dtype nvfp4", "--kv-cache-dtype nvfp4 .*; use --kv-cache-dtype auto or fp8_e4m3"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("--kv-cache-dtype bf16", "--kv-cache-dtype bf16 with a torch.float16 model"),
        ("--dtype float32", "dtype is torch.float32"),
        (f"--tp 2 --dcp-size 2 {EAGLE} --speculative-eagle-topk 1", "drafts with decode context parallelism"),
        ("--tp 2 --enable-prefill-cp --cp-strategy interleave", "use --cp-strategy zigzag"),
        ("--tp 2 --dcp-size 2 --enable-deterministic-inference", "not batch-invariant"),
        ("--enable-kv-cache-sharding", "drop --enable-kv-cache-sharding"),
        ("--enable-unified-memory", "drop --enable-unified-memory"),
        ("--enable-page-major-kv-layout", "drop --enable-page-major-kv-layout"),
        (
            "--is-embedding --chunked-prefill-size -1 --disable-radix-cache --prefill-only-disable-kv-cache",
            "drop --pre",
        ),
        ("--enable-mis", "drop --enable-mis"),
        ("--dllm-algorithm LowConfidence", "drop --dllm-algorithm"),
        ("--enable-nvidia-megakernel", "drop --enable-nvidia-megakernel"),
        ("--enable-amd-monokernel", "drop --enable-amd-monokernel"),
        ("--cuda-graph-backend-prefill full", "use --cuda-graph-backend-prefill breakable"),
        ("""--cuda-graph-config '{"prefill": {"backend": "full"}}'""", "full prefill graphs"),
        *([("--enable-pdmux", "drop --enable-pdmux")] if sglang.__version__ == "0.5.23" else []),
    ],
)
def test_flags_that_we_cannot_serve_stop_the_launch(launch, flags, message):
    with pytest.raises(ValueError, match=f"atom.*{message}|{message}.*atom"):
        launch(f"{ATOM} {flags}")


def test_trees_are_refused_when_only_the_draft_names_us(launch):
    trees = f"--attention-backend triton {EAGLE} --speculative-eagle-topk 2"
    assert resolved_view(launch(trees)).speculative_eagle_topk == 2
    with pytest.raises(ValueError, match="atom does not serve tree drafts"):
        launch(f"{trees} --speculative-draft-attention-backend atom")


@pytest.mark.parametrize(
    ("changes", "message"), [(LLAMA, "runs LlamaForCausalLM without any"), ({"kv_lora_rank": 384}, "a latent of 384")]
)
def test_models_that_we_cannot_serve_stop_the_launch(launch, changes, message):
    with pytest.raises(ValueError, match=message):
        launch(ATOM, **changes)
    assert launch("--attention-backend triton", **changes)


def test_a_launch_stops_if_sglang_replaces_our_name(launch):
    def replace(arguments):
        declare_resolution(arguments, "test", attention_backend="triton")

    arguments = launch(ATOM)
    arguments._resolution_finished = False
    with pytest.raises(ValueError, match="on its triton backend, not on atom"):
        config.check_after(arguments, replace)


@pytest.fixture
def llama_drafts(small_model, tmp_path_factory):
    return (
        f"{CHAIN} --speculative-draft-model-path {write_config(small_model, tmp_path_factory.mktemp('draft'), **LLAMA)}"
    )


@pytest.mark.parametrize(
    ("flags", "on_hopper", "backend"),
    [
        (ATOM, True, "fa3"),
        (ATOM, False, "triton"),
        (f"{ATOM} --decode-attention-backend flashmla", True, "fa3"),
        (f"{ATOM} --speculative-draft-attention-backend triton", True, "triton"),
        ("--attention-backend triton", True, None),
    ],
)
def test_a_draft_without_mla_gets_sglangs_default(launch, llama_drafts, flags, on_hopper, backend):
    with override_platform(is_hopper_with_cuda_12_3=on_hopper):
        assert resolved_view(launch(f"{flags} {llama_drafts}")).speculative_draft_attention_backend == backend


def test_a_draft_without_mla_that_names_us_stops_the_launch(launch, llama_drafts):
    with pytest.raises(ValueError, match="LlamaForCausalLM has none; use --speculative-draft-attention-backend"):
        launch(f"{ATOM} {llama_drafts} --speculative-draft-attention-backend atom")


def stock_arguments(model, with_plugin):
    if with_plugin:
        load_plugins()
    arguments = resolve(model, f"--attention-backend triton --random-seed 0 {EAGLE} --speculative-eagle-topk 2")
    resolved = resolved_view(arguments)
    return "atom" in ATTENTION_BACKENDS, {name: repr(getattr(resolved, name)) for name in arguments._raw_input}


def test_another_backends_arguments_resolve_as_without_the_plugin(small_model):
    with without_gpu.fresh.Pool(1, maxtasksperchild=1) as pool:
        without, installed = (pool.apply(stock_arguments, (str(small_model.folder), load)) for load in (False, True))
    assert (without[0], installed[0]) == (False, True)
    assert without[1] == installed[1]


class TestOtherReleases:
    @pytest.fixture(autouse=True)
    def _unchecked(self):
        load_plugins()
        contract.check_all.cache_clear()

    def test_this_one_is_known(self, caplog):
        contract.check_all()
        assert "atom is tested with" not in caplog.text

    def test_a_warning_if_the_contract_holds(self, monkeypatch, caplog):
        monkeypatch.setattr(sglang, "__version__", "1.1.0")
        contract.check_all()
        assert "tested with SGLang 1.0 and 0.5.23, not 1.1.0" in caplog.text

    def test_a_symbol_that_gained_a_parameter_is_named(self, monkeypatch):
        monkeypatch.setattr(AttentionBackend, "init_cuda_graph_state", lambda self, max_bs, max_num_tokens, pool: None)
        with pytest.raises(ContractError, match=r"init_cuda_graph_state takes \(self, max_bs, max_num_tokens, pool\)"):
            ATTENTION_BACKENDS["atom"](None)

    @pytest.mark.parametrize("name_list", registries.NAME_LISTS)
    def test_a_list_that_lacks_our_name_is_named(self, monkeypatch, name_list):
        module, name = name_list.split(":")
        monkeypatch.setattr(sys.modules[module], name, ["fa3"])
        with pytest.raises(ContractError, match=f"{name} lacks 'atom'"):
            ATTENTION_BACKENDS["atom"](None)

    def test_a_cache_that_was_sized_without_our_scratch_is_noticed(self):
        with pytest.raises(ContractError, match="sized its cache before atom could reserve its scratch"):
            ATTENTION_BACKENDS["atom"](SimpleNamespace(device="cpu"))

    def test_the_name_is_withheld_if_a_registry_is_gone(self, monkeypatch, caplog):
        import atom_sglang

        monkeypatch.delattr("sglang.srt.arg_groups.resolution_hooks.register_resolution_hook")
        monkeypatch.setattr("sglang.srt.arg_groups.choices.ATTENTION_BACKEND_CHOICES", choices := [])
        monkeypatch.setattr(registries, "offer_name", registries.offer_name.__wrapped__)
        atom_sglang.register()
        assert "atom is unavailable" in caplog.text and "register_resolution_hook is missing" in caplog.text
        assert not choices
