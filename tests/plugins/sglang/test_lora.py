"""An adapter on `kv_b_proj`, loaded and applied by SGLang's own LoRA manager, against the merged weights."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.plugins.sglang.worker import mla_layer, new_batch, sparse_worker, worker

pytestmark = pytest.mark.sglang_on_cpu

RANK, HEADS = 16, 2
LORA = "--enable-lora", "--lora-target-modules", "kv_b_proj", "--max-lora-rank", str(RANK)


class Unpinned(torch.overrides.TorchFunctionMode):
    """Pinned memory needs a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})


def factors():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(RANK, 512, generator=generator) / 23, torch.randn(HEADS * 256, RANK, generator=generator) / 4


def write_adapter(folder):
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["kv_b_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.kv_b_proj.lora_{}.weight"
    save_file(dict(zip(map(name.format, "AB"), factors(), strict=True)), folder / "adapter_model.safetensors")
    return str(folder)


def load_adapter(runner, folder):
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.lora.lora_registry import LoRARef

    lora_tuning_config.get_device_name = lambda: "cpu"
    runner.lora_manager.load_config = LoadConfig()  # also beside a model of dummy weights
    assert runner.lora_manager.load_lora_adapter(LoRARef(lora_name="tuned", lora_path=folder, pinned=False)).success


@pytest.fixture(scope="module")
def run(small_model, tmp_path_factory):
    with worker(small_model.folder, *LORA) as run:
        run(load_adapter, write_adapter(tmp_path_factory.mktemp("adapter")))
        yield run


def prompts(runner, cached, new, adapted):
    """The same batch and cache at each call, with the adapter on the requests that `adapted` marks."""
    torch.manual_seed(0)
    (adapter,) = runner.lora_manager.loras
    batch = new_batch(runner, "EXTEND", cached, new, lora_ids=[adapter if on else None for on in adapted])
    batch.input_ids, batch.extend_num_tokens = torch.randint(100, (sum(new),)), sum(new)
    batch.positions = torch.cat([torch.arange(old, old + added) for old, added in zip(cached, new, strict=True)])
    batch.seq_lens_cpu, batch.extend_prefix_lens = batch.seq_lens, torch.tensor(cached, dtype=torch.int32)
    runner.lora_manager.fetch_new_loras(set(batch.lora_ids))
    with Unpinned():
        runner.lora_manager.prepare_lora_batch(batch)
    return batch


def attend(runner, batch):
    """What the first layer's attention gives to its output projection, and the form that it took."""
    attn, seen = mla_layer(runner), []
    runner.attn_backend.init_forward_metadata(batch)
    with attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].float())):
        runner.model.model(batch.input_ids, batch.positions, batch)
    return seen[0], attn.dispatch_attn_forward_method(batch).name


def error_against_merged(runner, cached, long_prompt):
    """The second of two requests has the adapter. A `long_prompt` counts as one that gains much by expanding."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    from atom_sglang import forms

    attn, new, (a, b) = mla_layer(runner), [5, 7], factors()
    weight = attn.kv_b_proj.base_layer.weight
    base, merged = weight.clone(), (weight.float() + b @ a).half()
    keys, values = merged.view(HEADS, 256, 512).split(128, 1)
    with (
        mock.patch.object(attn, "chunked_prefix_cache_threshold", 32),
        mock.patch.object(ForwardBatch, "get_max_chunk_capacity", lambda _: 80),
        mock.patch.object(forms, "_LARGE_SAVING_FLOPS", -torch.inf if long_prompt else torch.inf),
    ):
        out, form = attend(runner, prompts(runner, cached, new, [False, True]))
        plain, plain_form = attend(runner, prompts(runner, cached, new, [False, False]))
        with mock.patch.multiple(attn, w_kc=keys, w_vc=values.transpose(1, 2)):
            weight.copy_(merged)
            tuned, _ = attend(runner, prompts(runner, cached, new, [False, False]))
            weight.copy_(base)
    want = torch.cat([plain[:5], tuned[5:]])
    assert relative_error(plain, want) > 0.3, "the adapter changes too little"
    return relative_error(out, want), form, plain_form


def relative_error(out, want):
    return float(((out - want).norm(dim=1) / want.norm(dim=1)).max())


@pytest.mark.parametrize(
    ("cached", "long_prompt", "form", "form_without_adapter"),
    [
        pytest.param([0, 0], False, "MHA_ONE_SHOT", "MHA_ONE_SHOT", id="no prefix"),
        pytest.param([0, 9], False, "MLA", "MLA", id="short prefix"),
        pytest.param([0, 9], True, "MLA", "MHA_ONE_SHOT", id="short prefix of a long prompt"),
        pytest.param([40, 0], False, "MLA", "MHA_ONE_SHOT", id="a neighbour's prefix"),
        pytest.param([3, 40], False, "MLA", "MHA_ONE_SHOT", id="past the threshold"),
        pytest.param([3, 90], False, "MLA", "MHA_CHUNKED_KV", id="several chunks"),
    ],
)
def test_an_adapter_after_any_prefix(run, cached, long_prompt, form, form_without_adapter):
    error, *forms = run(error_against_merged, cached, long_prompt)
    assert error < 0.01
    assert forms == [form, form_without_adapter]


def sparse_form(runner, cached, adapted):
    """The indexer needs a GPU, so only the choice is seen. The absorbed form is the dense model's."""
    batch = prompts(runner, [cached], [5], [adapted])
    with (
        mock.patch("sglang.srt.layers.attention.dsa_backend._is_cuda", True, create=True),
        mock.patch.object(runner.attn_backend, "_get_device_sm", lambda: 90),
    ):
        runner.attn_backend.set_dsa_prefill_impl(batch)
    return mla_layer(runner).dispatch_attn_forward_method(batch).name


def test_v32_expands_a_short_prompt_unless_an_adapter_must_reach_its_prefix(tmp_path):
    with sparse_worker(tmp_path / "model", "v32", *LORA) as run:
        run(load_adapter, write_adapter(tmp_path))
        assert run(sparse_form, 9, True) == "MLA"
        assert run(sparse_form, 0, True) == run(sparse_form, 9, False) == "MHA_ONE_SHOT"
