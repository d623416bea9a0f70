"""What the flag selects for a sparse model, and what it refuses."""

import pytest
import torch
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.model_executor.layers import indexer_topk
from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
from vllm.models.deepseek_v4 import sparse_mla as v4_metadata
from vllm.models.deepseek_v4.nvidia import model as v4_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from atom_backend.serving import support
from atom_backend.serving.engine import ContractError
from atom_vllm import topk
from atom_vllm.models.deepseek_v4 import AtomV4Attention
from atom_vllm.models.deepseek_v32 import AtomSparseBackend
from atom_vllm.prefill import AtomPrefill
from tests.plugins.vllm.sparse_worker import V4Worker, V32Worker, sparse_config, start_worker
from tests.plugins.vllm.test_selection import select

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")

MTP = {"method": "mtp", "num_speculative_tokens": 3}


def layer_with_indexer(folder, name, **arguments):
    support._log_once.cache_clear()
    config = sparse_config(folder, name, **arguments)
    return (V4Worker(config, {}, 1) if name == "v4" else V32Worker(config, {})).layer


@pytest.mark.parametrize("name", ["v32", "glm", "v4"])
def test_one_flag_selects_our_top_k_and_attention_and_the_log_says_so(tmp_path, server_log, name):
    layer = layer_with_indexer(tmp_path, name, speculative_config=MTP)
    if name == "v4":
        assert isinstance(layer, AtomV4Attention) and layer.padded_heads == 8
    else:
        assert layer.get_attn_backend() is AtomSparseBackend and isinstance(layer.prefill_backend, AtomPrefill)
    assert indexer_topk.get_indexer_topk(layer.indexer.indexer_op.topk_backend).forward is topk.pick_for_decode
    assert indexer_topk.get_indexer_topk("auto").forward.__module__.startswith("vllm.")
    (kernels,) = [line for line in server_log if line.startswith("atom's kernels")]
    assert " top-k, " in kernels and " sparse attention" in kernels and (" prefill" in kernels) == (name != "v4")


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_a_top_k_that_the_user_names_is_kept(tmp_path, server_log, name):
    layer = layer_with_indexer(tmp_path, name, sparse_indexer_topk_backend="persistent")
    assert layer.indexer.indexer_op.topk_backend == "persistent"
    assert [line for line in server_log if line.startswith("atom's kernels") and "top-k" not in line]


MODELOPT = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
FP8_SETTINGS = [({}, "fp8"), ({}, "fp8_ds_mla"), ({}, "fp8_e4m3"), (MODELOPT, "auto")]


def cache_format(folder, changes, **arguments):
    config = sparse_config(folder, "v32", changes, **arguments)
    cache = config.cache_config.cache_dtype
    with set_current_vllm_config(config):
        backend = mla_attention.get_attn_backend(576, torch.bfloat16, cache, use_mla=True, use_sparse=True)
    return mla_attention._canonicalize_sparse_mla_kv_cache_dtype(backend, cache)


@pytest.mark.usefixtures("with_flashinfer")
@pytest.mark.parametrize(("changes", "flag"), [({}, "auto"), *FP8_SETTINGS])
def test_the_same_flags_give_the_same_cache_format_as_on_stock(tmp_path, changes, flag):
    stock = cache_format(tmp_path, changes, kv_cache_dtype=flag, attention_backend=None)
    assert cache_format(tmp_path, changes, kv_cache_dtype=flag) == stock


@pytest.mark.parametrize("with_flashinfer", [False], indirect=True)
@pytest.mark.parametrize(("changes", "flag"), FP8_SETTINGS)
def test_an_fp8_cache_is_packed_wherever_stock_has_no_other(tmp_path, with_flashinfer, changes, flag):
    assert cache_format(tmp_path, changes, kv_cache_dtype=flag) == "fp8_ds_mla"


def test_v4_keeps_vllms_layer_where_atom_is_not_named(tmp_path):
    """Here only the draft names it."""
    config = sparse_config(
        tmp_path, "v4", attention_backend=None, speculative_config=MTP | {"attention_backend": "atom"}
    )
    start_worker(config)
    assert v4_model._select_dsv4_attn_cls(config) is v4_model.DeepseekV4FlashMLAAttention
    assert v4_model._select_dsv4_attn_cls(config.speculative_config.apply_draft_overrides(config)) is AtomV4Attention


HOST_POOL = KVTransferConfig(
    kv_connector="HiSparseConnector", kv_role="kv_both", kv_connector_extra_config={"host_pool_gib": 1}
)
HISPARSE = {"attention_config": {"hisparse_config": {}}, "kv_transfer_config": HOST_POOL}
UNKNOWN = {"architectures": ["DeepseekV3ForCausalLM"]}


@pytest.mark.parametrize(
    ("name", "changes", "arguments", "message"),
    [
        ("v32", UNKNOWN, {}, r"DeepseekV3ForCausalLM \(deepseek_v32\) has sparse attention layers"),
        ("v4", {}, {"dtype": "float16"}, "atom serves sparse models in bfloat16"),
        ("v32", {}, {"kv_cache_dtype": "fp8_e5m2"}, "with --kv-cache-dtype fp8_e5m2"),
        ("v4", {}, {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "with context parallelism"),
        ("v4", {}, {"prefill_context_parallel_size": 2}, "with context parallelism"),
        ("v32", {}, HISPARSE, "does not serve HiSparse"),
    ],
)
def test_what_we_do_not_serve_is_refused_before_any_layer_is_built(tmp_path, name, changes, arguments, message):
    with pytest.raises(ValueError, match=message):
        sparse_config(tmp_path, name, changes, **arguments)


def test_batch_invariant_mode_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="unset VLLM_BATCH_INVARIANT"):
        sparse_config(tmp_path, "v4")


@pytest.mark.parametrize("drafts_only", [False, True])
def test_other_gpus_are_refused_and_keep_vllms_backends(tmp_path, monkeypatch, drafts_only):
    blackwell = classmethod(lambda cls, device_id=0: DeviceCapability(10, 0))
    monkeypatch.setattr(type(current_platform), "get_device_capability", blackwell)
    assert sparse_config(tmp_path, "v32", attention_backend=None).attention_config.backend is None
    named = (
        {"attention_backend": None, "speculative_config": MTP | {"attention_backend": "atom"}} if drafts_only else {}
    )
    with pytest.raises(ValueError, match="GPUs after Hopper"):
        sparse_config(tmp_path, "v32", **named)


def test_a_block_size_that_the_indexer_cannot_read_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"ATOM .*the block size is 16; atom supports multiples of 64"):
        V32Worker(sparse_config(tmp_path, "v32", block_size=16), {})


def test_a_changed_v32_symbol_is_named_and_spares_dense_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_mla_attention.SparseMLACommonImpl, "_forward_mqa_kernel", lambda self, q, window: None)
    config = sparse_config(tmp_path, "v32")
    with pytest.raises(ContractError, match=r"_forward_mqa_kernel takes \(self, q, window\)"):
        select(config, use_sparse=True)
    assert not select(config).is_sparse()


def test_a_missing_v4_symbol_stops_only_a_worker_that_chose_atom(tmp_path, monkeypatch):
    monkeypatch.delattr(v4_metadata, "build_c128a_topk_metadata")
    start_worker(sparse_config(tmp_path, "v4", attention_backend=None))
    with pytest.raises(ContractError, match="build_c128a_topk_metadata is missing"):
        start_worker(sparse_config(tmp_path, "v4"))
