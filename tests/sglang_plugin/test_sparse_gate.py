"""Which launches of a sparse model pass the gate, through SGLang's own parser, and what a server then builds."""

import dataclasses
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import override_platform

from atom_backend._serving.seams import SeamError
from atom_sglang import refusals, seams
from tests.servers import write_tokenizer
from tests.sglang_plugin import without_gpu, worker
from tests.sglang_plugin.servers import NO_GRAPHS
from tests.sglang_plugin.test_launch import ATOM, EAGLE, resolve
from tests.sparse_models import write_config

pytestmark = pytest.mark.sglang_on_cpu

# As operators run V4 today on SGLang's own backend.
V4_LAUNCH = (
    "--tp 8 --page-size 256 --swa-full-tokens-ratio 0.10 --chunked-prefill-size 16384 --max-running-requests 256"
    " --kv-cache-dtype fp8_e4m3 --disable-radix-cache --cuda-graph-max-bs-decode 256"
    f" {EAGLE} --speculative-eagle-topk 1"
)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Resolves a command line as on a Hopper GPU. Gives the resolved arguments, and what the gate was told."""
    load_plugins()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))

    def resolved(name, flags, on_hopper=True, **changes):
        with override_platform(is_sm90=on_hopper):
            arguments = resolve(write_config(tmp_path, name, **changes), flags)
            return refusals._resolved(arguments), refusals.describe(arguments, refusals.target_model(arguments))

    return resolved


def test_the_launch_that_operators_use_for_v4_keeps_our_name(launch):
    resolved, setup = launch("v4", f"{ATOM} {V4_LAUNCH}", num_attention_heads=64, o_groups=8)
    assert (resolved.attention_backend, resolved.page_size, resolved.tp_size) == ("atom", 256, 8)
    assert setup.sparse_family == "V4" and setup.our_topk


@pytest.mark.parametrize(
    ("name", "flags"), [("v32", f"{EAGLE} --speculative-eagle-topk 1"), ("glm", "--kv-cache-dtype fp8_e4m3")]
)
def test_v32_and_glm_keep_our_name(launch, name, flags):
    resolved, setup = launch(name, f"{ATOM} {flags}")
    assert (resolved.attention_backend, resolved.page_size) == ("atom", 64)
    assert setup.sparse_family == "V3.2" and setup.our_topk


def test_without_the_flag_v4_keeps_sglangs_backend(launch):
    assert launch("v4", "")[0].attention_backend == "dsv4"


@pytest.mark.parametrize("choice", ["torch", "sgl-kernel"])
def test_a_top_k_that_the_user_names_is_kept(launch, choice):
    assert not launch("v4", f"{ATOM} --dsa-topk-backend {choice}")[1].our_topk
    assert launch("v4", f"{ATOM} --speculative-dsa-topk-backend {choice}")[1].our_topk


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("v4", "--decode-attention-backend atom", "the prefill and the decode of DeepseekV4ForCausalLM together"),
        ("v4", f"{ATOM} --dsv4-attn-backend trtllm", "--dsv4-attn-backend chooses among SGLang's sparse"),
        ("v4", f"{ATOM} --enable-hisparse", "does not serve HiSparse"),
        ("v4", f"{ATOM} --speculative-algorithm DSPARK", "with DSPARK drafts"),
        ("v32", f"{ATOM} --dsa-decode-backend fa3", "--dsa-decode-backend chooses among SGLang's sparse"),
        ("v32", f"{ATOM} --dtype float16", "atom serves sparse models in bfloat16"),
        ("v4", f"{ATOM} --enable-deterministic-inference", "in batch-invariant mode"),
        ("v32", f"{ATOM} --enable-deterministic-inference --dsa-topk-backend torch", "needs atom's top-k"),
        ("v32", f"{ATOM} --tp 2 --attn-dp-size 2", "with DP attention"),
    ],
)
def test_what_we_do_not_serve_is_refused_by_name(launch, name, flags, message):
    with pytest.raises(ValueError, match=message):
        launch(name, flags)


def test_v32_is_admitted_in_deterministic_mode(launch):
    assert launch("v32", f"{ATOM} --enable-deterministic-inference")[1].batch_invariant


def test_v41_is_refused_by_name(launch):
    with pytest.raises(ValueError, match=r"\(deepseek_v41\) has sparse attention layers.*not V4\.1"):
        launch("v4", ATOM, model_type="deepseek_v41", compress_ratios=[0, 1, 2])


def test_other_gpus_are_refused(launch):
    with pytest.raises(ValueError, match="only on Hopper GPUs"):
        launch("v4", ATOM, on_hopper=False)


def test_the_seams_hold_and_a_changed_one_is_named(monkeypatch):
    seams.check_sparse("V4")
    monkeypatch.setattr(DeepseekV4AttnBackend, "_use_sparse_prefill", lambda self, batch: True)
    seams.check_sparse("V3.2")
    with pytest.raises(SeamError, match=r"_use_sparse_prefill takes \(self, batch\)"):
        seams.check_sparse("V4")


def load_backends(model):
    """In a process of its own: the modules of the model's backend, of its top-k, and of EAGLE's backends."""
    from sglang.srt.layers.rotary_embedding import rope_variant
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    describe = refusals.describe
    refusals.describe = lambda *launch: dataclasses.replace(describe(*launch), on_hopper=True)
    torch.cuda.get_device_capability, rope_variant.get_device = lambda device=None: (9, 0), lambda: "cpu"
    flags = f"{ATOM} --device cpu --load-format dummy --context-length 4096 --max-total-tokens 16384"
    worker._load(["--model-path", model, *flags.split(), *NO_GRAPHS, "--max-running-requests", "2"])
    runner = worker._runner
    factory = DraftBackendFactory(runner, topk=1, speculative_num_steps=3)
    backends = [
        runner.attn_backend,
        factory.create_draft_extend_backend(),
        *factory.create_decode_backend().attn_backends,
    ]
    return {(type(backend).__module__, type(backend.dsa_topk_backend).__module__) for backend in backends}


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_the_model_and_its_draft_get_our_backend_and_top_k(tmp_path, name):
    model = write_config(tmp_path, name, hidden_size=256, q_lora_rank=128, o_lora_rank=128, num_attention_heads=2)
    write_tokenizer(tmp_path)
    with ProcessPoolExecutor(1, without_gpu.fresh) as process:
        assert process.submit(load_backends, model).result() == {(f"atom_sglang.deepseek_{name}", "atom_sglang.topk")}
