"""Queries and keys that, unlike normal noise, look like a trained model's, and those of a small trained model."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.helpers import USERS_ENVIRONMENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORED = Path(__file__).parents[1] / ".activations" / "smollm2.pt"  # git ignores it; copy it to a host without network
_LAYERS, _TOKENS, _QUERY_TOKENS = (3, 5, 7), 512, 64


def noise(rows, keys, width, device):
    """float32 queries `[rows, width]` and keys `[keys, width]`. At a scale of 1, the logits have a spread of 1."""
    return torch.randn(rows, width, device=device) * width**-0.5, torch.randn(keys, width, device=device)


def dominant_first_token(rows, keys, width, device):
    """Through the last column, the first key lies 16 nats above the nearly level rest. It has little value."""
    q, k = noise(rows, keys, width, device)
    q *= 0.05
    k[0] *= 1e-6
    q[:, -1], k[:, -1], k[0, -1] = 2, 0, 8
    return q / 64, k * 64  # so that float16 can hold the small outputs


def outlier_channels(rows, keys, width, device):
    """A few columns of the keys are 30 times the rest, and the queries make as much less of them."""
    q, k = noise(rows, keys, width, device)
    q[:, 5::61] /= 30
    k[:, 5::61] *= 30
    return 3 * q, k


def values_with_mean(rows, keys, width, device):
    q, k = noise(rows, keys, width, device)
    return q / 2, k.add_(1)


def large_logits(rows, keys, width, device):
    q, k = noise(rows, keys, width, device)
    return 100 * q, k


def trained(rows, keys, width, device):
    """The model's heads of keys lie side by side. A query is 0 outside its own, so the logits are the model's."""
    queries, all_keys = _trained_activations()  # [tokens, heads, 64] and [tokens, kv_heads, 64]
    assert keys <= _TOKENS
    kv_heads, group = width // 64, queries.shape[1] // all_keys.shape[1]
    row = torch.arange(rows)
    token, head = row // (kv_heads * group) % _QUERY_TOKENS, row % (kv_heads * group)
    q = torch.zeros(rows, kv_heads, 64)
    q[row, head // group] = queries[token, head].float() * 64**-0.5
    return q.flatten(1).to(device), all_keys[:keys, :kv_heads].flatten(1).float().to(device)


KINDS = (dominant_first_token, outlier_channels, values_with_mean, large_logits, trained)


@functools.cache
def _trained_activations():
    if not STORED.exists():
        # In a process of its own, since vLLM's tests put this one in Hugging Face's offline mode.
        subprocess.run([sys.executable, "-m", __name__], env=USERS_ENVIRONMENT, cwd=STORED.parents[2], check=True)
    return torch.load(STORED)


def _run_model():
    """What some layers' attention is given, after the rotary embedding, as the model reads our README."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    seen = []

    def record(module, q, k, *args, **kwargs):
        seen.append((q[0, :, -_QUERY_TOKENS:].transpose(0, 1), k[0].transpose(0, 1)))
        return AttentionInterface()["sdpa"](module, q, k, *args, **kwargs)

    AttentionInterface.register("recorded", record)
    text = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :_TOKENS]
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="recorded")
    del model.layers[max(_LAYERS) + 1 :]
    with torch.no_grad():
        model(tokens, use_cache=False)
    return [torch.cat([seen[layer][side] for layer in _LAYERS], dim=1).bfloat16() for side in (0, 1)]


if __name__ == "__main__":
    STORED.parent.mkdir(exist_ok=True)
    unfinished = STORED.with_suffix(f".{os.getpid()}")
    torch.save(_run_model(), unfinished)
    unfinished.replace(STORED)
