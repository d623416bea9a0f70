"""DeepSeek V4.1's layers, and what they keep of vLLM's Hopper layer."""

from unittest import mock

import pytest

from atom_backend import sparse_mla
from tests.helpers.common import new_builds
from tests.plugins.vllm.sparse_worker import V41Worker, sparse_config
from tests.plugins.vllm.test_sparse_layers import EXACT_CACHE

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")


def v41_config(folder, candidate_scoring=False, **arguments):
    """vLLM's default scoring of candidates cannot be imported without CuTe."""
    sizes = {"num_attention_heads": 8, "o_groups": 1, "index_n_heads": 32}
    scoring = {"indexer_sparse_logits": candidate_scoring}
    return sparse_config(folder, "v41", sizes, language_model_only=True, attention_config=scoring, **arguments)


@pytest.mark.parametrize(("layer", "ratio"), [(0, 0), (2, 2), (4, 1)])
def test_a_layer_attends_to_its_window_its_sources_keys_and_its_sink(tmp_path, layer, ratio):
    worker = V41Worker(v41_config(tmp_path), {0: 300, 1: 20}, layer)
    assert worker.layer.compress_ratio == ratio and not worker.layer.is_kv_source
    with new_builds() as built, mock.patch("atom_vllm.window.sparse_mla", wraps=sparse_mla) as attend:
        assert worker.step({1: 1, 0: 3}) < EXACT_CACHE
    assert [call.kwargs["sliding"] for call in attend.call_args_list] == [False, ratio == 0]
    window = worker.metadata[worker.layer.swa_cache_layer.prefix]
    assert (window.num_decode_tokens, window.num_prefill_tokens) == (1, 3)
    assert not built


def test_vllms_hopper_indexer_and_builders_are_kept(tmp_path):
    def parts(**arguments):
        layers = V41Worker(v41_config(tmp_path, **arguments), {}, 0).layers
        indexers = [layer.indexer for layer in layers if layer.indexer]
        owners = [*layers, *(layer.swa_cache_layer for layer in layers), *(each.k_cache for each in indexers)]
        classes = [owner.get_attn_backend() for owner in owners] + [type(each.indexer_op) for each in indexers]
        return classes, layers[0].padded_heads, [each.indexer_op.topk_backend for each in indexers]

    *stock, _ = parts(attention_backend=None)
    *ours, selectors = parts()
    assert ours == stock
    assert selectors == ["ATOM", "auto", "auto"]  # with any other name, the last two would score every key
    assert v41_config(tmp_path, candidate_scoring=None).attention_config.indexer_sparse_logits
