"""Small sparse models with peaked attention, and a tally of how our kernels agree with an engine's inside a server."""

import json
import math

import torch
from torch.nn.functional import pad

import atom_backend
from atom_backend.serving.config import ServingConfig
from atom_backend.tools.accuracy.models.sparse_configs import CONFIGS, as_published

# Each engine compiles V4's hyper-connections anew for every split count, for minutes in all. The tests pin it.
HYPER_CONNECTION_SPLITS = 16

# What turns the random HY V4 into a Flash. Its second layer has a window, and twice the heads.
HY_V4_FLASH = {
    "model_type": "hy_v4_flash",
    "layer_types": ["deepseek_sparse_attention", "sliding_attention", "deepseek_sparse_attention"],
    "indexer_types": ["full"] * 3,
    "num_key_value_heads": 2,
    "swa_num_attention_heads": 4,
    "sliding_window": 64,
    "o_lora_rank": None,
    "index_topk": 128,
    "compressed_indexer_group_topk": 32,
    "compressed_indexer_candidate_topk": 128,
}


def write_config(folder, name, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(as_published(CONFIGS[name] | changes)))
    return str(folder)


@torch.no_grad()
def draw_peaked_weights(model, spread=3.0):
    """Activations of unit size, and attention logits so spread that a few keys, and V4's sinks, take the weight."""
    for name, weight in model.named_parameters():
        owner = name.rpartition(".")[0]
        if not weight.is_floating_point() or weight.dim() == 0:
            continue
        generator = torch.Generator(weight.device).manual_seed(sum(name.encode()))
        if name.endswith("attn_sink"):  # near the log-sum-exp
            weight.normal_(8, 1, generator=generator)
        elif "norm" in owner.rpartition(".")[2]:
            keys = owner.endswith(("kv_norm", "attn.compressor.norm"))  # V4 normalises its queries last
            weight.fill_(0 if name.endswith("bias") else spread if keys else 1)
        else:
            gain = spread if owner.endswith("q_b_proj") else 1
            fan_in = 1 if "embed_tokens" in name else weight.shape[-1]
            weight.normal_(0, gain * fan_in**-0.5, generator=generator)


def pad_heads(tensor, value=0.0):
    """To the 64 heads that FlashMLA's fp8 kernels need: [tokens, heads, width], or a sink's [heads]."""
    if tensor.dim() == 1:
        return pad(tensor, (0, 64 - len(tensor)), value=value)
    return pad(tensor, (0, 0, 0, 64 - tensor.shape[1]), value=value)


def keep_the_engines_scores():
    """So that both top-k kernels can pick from the same ones. A server that compares nothing runs our indexer."""
    ServingConfig.our_indexer = False


def with_wrong_scale(*args, scale, **kwargs):
    """A fault that shows only if attention is peaked."""
    return atom_backend.sparse_mla(*args, scale=scale * 1.1, **kwargs)


def without_sink(*args, sink, **kwargs):
    return atom_backend.sparse_mla(*args, **kwargs)


class Agreement:
    """Kept on the device and never synchronised, so a comparison captured in a graph counts at every replay."""

    def __init__(self, device):
        self._names = {}
        self._table = torch.zeros(64, 3, dtype=torch.float64, device=device)  # rows, sum of errors, worst error

    def _add(self, name, errors, counted):
        captured = errors.is_cuda and torch.cuda.is_current_stream_capturing()
        entry = self._table[self._names.setdefault(f"{name} {'graph' if captured else 'eager'}", len(self._names))]
        errors = torch.where(counted, errors.nan_to_num(1e9, 1e9), 0).double()
        entry[0] += counted.sum()
        entry[1] += errors.sum()
        entry[2] = torch.maximum(entry[2], errors.max())

    def of_outputs(self, layer, ours, stock, real_tokens):
        """The relative error of each head's output."""
        errors = (ours.float() - stock.float()).norm(dim=-1) / stock.float().norm(dim=-1).clamp(min=1e-6)
        self._add(f"attention {layer}", errors, real_tokens[:, None].expand_as(errors))

    def of_picks(self, scores, ours, stock, lengths):
        """Whether the picked scores differ, in each row where top-k discards some. Picks are columns of `scores`."""

        def picked(columns):
            values = scores.gather(1, columns.long().clamp(0, scores.shape[1] - 1))
            return values.masked_fill(columns < 0, -math.inf).sort().values

        self._add("picks", (picked(ours) != picked(stock)).any(1).float(), lengths > ours.shape[1])

    def take(self):
        """The figures since the last call."""
        entries = self._table.tolist()
        self._table.zero_()
        return {
            name: {"rows": int(rows), "mean": total / rows, "worst": worst}
            for name, (rows, total, worst) in zip(self._names, entries, strict=False)
            if rows
        }
