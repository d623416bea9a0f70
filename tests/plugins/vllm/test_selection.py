"""What the flag selects, and what it refuses, through vLLM's own parser, configuration and selector."""

import re

import pytest
import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.attention import mla_attention
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention import selector

from atom_backend.runtime import devices
from atom_backend.serving import support
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.engine import ContractError
from atom_backend.serving.models import HY_V4
from atom_vllm import contract
from atom_vllm.backend import AtomBackend
from atom_vllm.config import sparse_attention
from atom_vllm.prefill import AtomPrefill
from atom_vllm.support import SUPPORT
from tests.plugins.vllm.worker import DTYPE, STOCK_PREFILL, Worker, engine_config, write_model

pytestmark = pytest.mark.usefixtures("one_rank")


def select(config, head_size=576, dtype=DTYPE, kv_cache_dtype="auto", use_mla=True, **layer):
    with set_current_vllm_config(config):
        return selector.get_attn_backend(head_size, dtype, kv_cache_dtype, use_mla=use_mla, **layer)


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


@pytest.mark.parametrize(
    "flags",
    [
        ["--attention-backend", "atom"],
        ["--attention-backend", "ATOM"],
        ["--attention-config", '{"backend_per_kind": {"mla_attention": "atom"}}'],
    ],
)
def test_one_flag_selects_decode_and_prefill(parser, model, flags):
    arguments = parser.parse_args(["--model", model, "--skip-tokenizer-init", "--dtype", str(DTYPE)[6:], *flags])
    layer = Worker(AsyncEngineArgs.from_cli_args(arguments).create_engine_config()).layer
    assert layer.get_attn_backend() is AtomBackend
    assert isinstance(layer.prefill_backend, AtomPrefill)


@pytest.mark.parametrize("layer", [{"head_size": 128}, {"head_size": 64, "has_sliding_window": True}])
def test_a_hybrids_other_layers_keep_vllms_choice(model, layer):
    chosen = select(engine_config(model), use_mla=False, **layer)
    assert chosen is select(engine_config(model, attention_backend=None), use_mla=False, **layer)
    assert not chosen.is_mla()


def test_another_backend_is_left_alone(model):
    config = engine_config(model, attention_backend="TRITON_MLA")
    assert select(config).get_name() == "TRITON_MLA"
    assert config.attention_config.mla_prefill_backend is None
    with pytest.raises(ValueError, match="non-MLA not supported"):
        select(config, head_size=128, use_mla=False)


def test_a_model_without_mla_is_refused(model, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    with pytest.raises(ValueError, match="runs DeepseekV3ForCausalLM without any"):
        engine_config(model)


def test_kimi_is_served_over_either_cache(tmp_path):
    layers = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4}
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    kimi = {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", "linear_attn_config": layers}
    model = write_model(tmp_path, **kimi, **sizes)
    assert select(engine_config(model)) is AtomBackend
    assert select(engine_config(model, kv_cache_dtype="fp8"), kv_cache_dtype="fp8") is AtomBackend


def test_hy_v4_counts_as_sparse_only_if_a_layer_is(tmp_path):
    def hy_v4(kind):
        config = {"architectures": ["HYV4ForCausalLM"], "model_type": "hy_v4", "layer_types": ["full_attention", kind]}
        return write_model(tmp_path / kind, **config)

    dense = engine_config(hy_v4("full_attention"))
    assert dense.model_config.hf_text_config.index_topk
    assert select(dense).supports_sink()
    assert sparse_attention(dense) is None
    assert sparse_attention(engine_config(hy_v4("sparse_attention"), dtype="bfloat16")) is HY_V4.sparse


def test_adaptive_verification_is_refused(model):
    layer = selector.AttentionSelectorConfig(576, DTYPE, "auto", None, use_mla=True, use_adaptive_verification=True)
    with pytest.raises(ValueError, match="adaptive verification"):
        selector._cached_get_attn_backend(engine_config(model).attention_config.backend, layer)


def test_the_monokernel_is_refused(model):
    with pytest.raises(ValueError, match="--monokernel runs its own attention"):
        engine_config(model, kernel_config={"monokernel": True})


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"has_sliding_window": True}, "atom does not serve sliding-window MLA"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "the cache dtype is fp8_e5m2; atom supports auto"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "the cache dtype is fp8_ds_mla"),
        ({"dtype": torch.bfloat16, "kv_cache_dtype": "float16"}, "a 16-bit cache must have the model's"),
        ({"dtype": torch.float32}, "dtype is torch.float32"),
        ({"head_size": 192}, "is 192 wide"),
    ],
)
def test_layers_that_we_cannot_serve_are_refused_by_name(model, layer, message):
    with pytest.raises(ValueError, match=message):
        select(engine_config(model), **layer)


def test_the_advice_for_sliding_windows_works(model):
    config = engine_config(model, attention_config={"backend_per_kind": {"sliding_window_mla": "TRITON_MLA"}})
    assert select(config, has_sliding_window=True).get_name() == "TRITON_MLA"
    assert select(config) is AtomBackend


def test_a_sliding_window_is_refused_where_the_model_names_our_backend_itself(model):
    with pytest.raises(ValueError, match="sliding-window MLA"):
        Worker(engine_config(model), attn_backend=AtomBackend, sliding_window=64)


def test_sinks_are_refused_with_a_prefill_that_would_drop_them(model):
    with pytest.raises(ValueError, match="attention sinks, which only atom's prefill applies"):
        Worker(engine_config(model, attention_config=STOCK_PREFILL), sinks=torch.zeros(2))


@pytest.mark.parametrize(("gpu", "warned"), [("NVIDIA H200", False), ("NVIDIA H20", True), ("AMD MI300X", True)])
def test_the_server_log_says_when_a_gpu_is_unmeasured(model, server_log, gpu, warned):
    select(engine_config(model))
    support._log_once.cache_clear()
    SUPPORT.admit(ServingConfig("vLLM"), devices.Processor(gpu, "cuda", 90, 132, 232_448))
    assert f"atom serves the MLA layers on {gpu}" in server_log
    assert any(f"unmeasured on {gpu}, and may be slower" in line for line in server_log) == warned


class TestUntestedRelease:
    @pytest.fixture(autouse=True)
    def _next_release(self, monkeypatch):
        monkeypatch.setattr(vllm, "__version__", "0.99.1")
        contract.check_all.cache_clear()

    def test_warns_and_carries_on_if_the_contract_holds(self, model, server_log):
        assert select(engine_config(model)) is AtomBackend
        assert any("tested with vLLM 0.36 and 0.35, not 0.99.1" in line for line in server_log)

    def test_names_a_symbol_that_is_gone_and_lets_other_backends_start(self, model, monkeypatch):
        monkeypatch.delattr(mla_attention, "_get_kv_b_proj_input_dtype")
        with pytest.raises(ContractError, match=r"vLLM 0\.99\.1: .*_get_kv_b_proj_input_dtype is missing"):
            select(engine_config(model))
        assert select(engine_config(model, attention_backend="TRITON_MLA")).get_name() == "TRITON_MLA"

    def test_names_a_symbol_that_gained_a_parameter(self, model, monkeypatch):
        def forward_mqa(self, q, kv_c_and_k_pe_cache, attn_metadata, layer, window=None): ...

        monkeypatch.setattr(mla_attention.MLACommonImpl, "forward_mqa", forward_mqa)
        with pytest.raises(ContractError, match=re.escape("forward_mqa takes (self, q, kv_c_and_k_pe_cache")):
            select(engine_config(model))
