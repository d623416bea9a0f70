"""Checkpoints of the small sparse models, under the tensor names of the published ones."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file

from atom_backend.serving.models import sparse_family
from atom_backend.tools.accuracy.models.files import write_config, write_tokenizer
from atom_backend.tools.accuracy.models.sparse_configs import as_published

Shapes = dict[str, tuple[int, ...]]

# The deviation of the attention logits. A few keys, and V4's sinks, then take most of the weight.
_SPREAD = 3.0
_FLOAT32 = ("hc_", "sink", ".ape", "_ape", "A_log", "dt_bias", "e_score_correction_bias", "gate.bias")


def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor's values follow from its name, and keep the activations near unit size."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    normal, owner = torch.randn(shape, generator=generator), name.rpartition(".")[0]
    if name.endswith(("attn_sink", "learnable_sink_param")):  # near the log-sum-exp
        return normal + 8
    if name.endswith(("e_score_correction_bias", "gate.bias")):
        return torch.arange(shape[0]) * 10.0  # every token takes the same experts, so rounding cannot reroute one
    if owner.endswith("norm"):
        keys = owner.endswith(("kv_norm", "attn.compressor.norm"))  # V4 normalises its queries last
        return torch.full(shape, 0.0 if name.endswith("bias") else _SPREAD if keys else 1.0)
    gain = _SPREAD if owner.endswith("q_b_proj") else 1
    fan_in = 1 if owner.endswith(("embed", "embed_tokens", "tok_emb")) else shape[-1]
    return normal.mul_(gain * fan_in**-0.5)


def write_sparse(folder: Path, config: Mapping[str, Any]) -> None:
    sizes = SimpleNamespace(**config)
    family = sparse_family(sizes.architectures[0], sizes.model_type)
    assert family and family.sparse
    layouts = {"deepseek_v32": _v32, "deepseek_v4": _v4, "deepseek_v41": _v41, "glm5_next": _glm53, "hy_v4": _hy4}
    shapes = layouts[family.sparse.module](sizes)
    write_config(folder, as_published(config))
    write_tokenizer(folder)
    weights = {
        name: draw(name, shape).to(torch.float32 if any(part in name for part in _FLOAT32) else torch.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes: tuple[int, ...]) -> Shapes:
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def _mlp(names: tuple[str, str, str], hidden: int, inner: int) -> Shapes:
    gate, up, down = names
    return _weights(**{gate: (inner, hidden), up: (inner, hidden), down: (hidden, inner)})


def _experts(c: SimpleNamespace, names: tuple[str, str, str], bias: str) -> Shapes:
    expert = _mlp(names, c.hidden_size, c.moe_intermediate_size)
    shapes = {"gate.weight": (c.n_routed_experts, c.hidden_size), f"gate.{bias}": (c.n_routed_experts,)}
    shapes |= _under("shared_experts", expert)
    for number in range(c.n_routed_experts):
        shapes |= _under(f"experts.{number}", expert)
    return shapes


def _indexer_queries(c: SimpleNamespace) -> Shapes:
    return _weights(
        wq_b=(c.index_n_heads * c.index_head_dim, c.q_lora_rank), weights_proj=(c.index_n_heads, c.hidden_size)
    )


def _v32_layer(c: SimpleNamespace, number: int) -> Shapes:
    hidden, heads = c.hidden_size, c.num_attention_heads
    attention = _weights(
        q_a_proj=(c.q_lora_rank, hidden),
        q_a_layernorm=(c.q_lora_rank,),
        q_b_proj=(heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank),
        kv_a_proj_with_mqa=(c.kv_lora_rank + c.qk_rope_head_dim, hidden),
        kv_a_layernorm=(c.kv_lora_rank,),
        kv_b_proj=(heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
        o_proj=(hidden, heads * c.v_head_dim),
    )
    if getattr(c, "index_topk_pattern", "")[number : number + 1] != "S":  # which shares the last layer's picks
        keys = _weights(wk=(c.index_head_dim, hidden), k_norm=(c.index_head_dim,))
        attention |= _under("indexer", _indexer_queries(c) | keys | {"k_norm.bias": (c.index_head_dim,)})
    names = "gate_proj", "up_proj", "down_proj"
    is_dense = number < c.first_k_dense_replace
    mlp = _mlp(names, hidden, c.intermediate_size) if is_dense else _experts(c, names, "e_score_correction_bias")
    norms = _weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
    return norms | _under("self_attn", attention) | _under("mlp", mlp)


def _v32(c: SimpleNamespace) -> Shapes:
    hidden, table = (c.hidden_size,), (c.vocab_size, c.hidden_size)
    shapes = _weights(lm_head=table) | _under("model", _weights(embed_tokens=table, norm=hidden))
    for number in range(c.num_hidden_layers + 1):  # the last is the MTP layer
        shapes |= _under(f"model.layers.{number}", _v32_layer(c, number))
    mtp = _weights(embed_tokens=table, enorm=hidden, hnorm=hidden, eh_proj=(c.hidden_size, 2 * c.hidden_size))
    mtp |= _under("shared_head", _weights(norm=hidden, head=table))
    return shapes | _under(f"model.layers.{c.num_hidden_layers}", mtp)


def _hyper_connection(c: SimpleNamespace, name: str, mixes: int, scales: int) -> Shapes:
    return {
        f"hc_{name}_fn": (mixes, c.hc_mult * c.hidden_size),
        f"hc_{name}_base": (mixes,),
        f"hc_{name}_scale": (scales,),
    }


def _compressor(c: SimpleNamespace, ratio: int, width: int) -> Shapes:
    states = 2 * width if ratio == 4 else width  # at that ratio the groups of tokens overlap
    weights = _weights(wkv=(states, c.hidden_size), wgate=(states, c.hidden_size), norm=(width,))
    return _under("compressor", weights | {"ape": (ratio, states)})


def _v4_layer(c: SimpleNamespace, ratio: int) -> Shapes:
    hidden, heads, mixes = c.hidden_size, c.num_attention_heads, (2 + c.hc_mult) * c.hc_mult
    attention = _weights(
        wq_a=(c.q_lora_rank, hidden),
        q_norm=(c.q_lora_rank,),
        wq_b=(heads * c.head_dim, c.q_lora_rank),
        wkv=(c.head_dim, hidden),
        kv_norm=(c.head_dim,),
        wo_a=(c.o_groups * c.o_lora_rank, heads * c.head_dim // c.o_groups),
        wo_b=(hidden, c.o_groups * c.o_lora_rank),
    )
    attention["attn_sink"] = (heads,)
    if ratio:
        attention |= _compressor(c, ratio, c.head_dim)
    if ratio == 4:
        attention |= _under("indexer", _indexer_queries(c) | _compressor(c, ratio, c.index_head_dim))
    shapes = _weights(attn_norm=(hidden,), ffn_norm=(hidden,)) | _under("attn", attention)
    shapes |= _hyper_connection(c, "attn", mixes, 3) | _hyper_connection(c, "ffn", mixes, 3)
    return shapes | _under("ffn", _experts(c, ("w1", "w3", "w2"), "bias"))


def _dspark(c: SimpleNamespace) -> Shapes:
    """Window-only stages. The first also projects the target's hidden states, and the last has the heads."""
    hidden, markov, shapes = c.hidden_size, (c.vocab_size, c.dspark_markov_rank), Shapes()
    for stage in range(c.n_mtp_layers):
        shapes |= _under(f"mtp.{stage}", _v4_layer(c, 0))
    first = _weights(main_proj=(hidden, hidden * len(c.dspark_target_layer_ids)), main_norm=(hidden,))
    last = _weights(norm=(hidden,)) | _hyper_connection(c, "head", c.hc_mult, 1)
    last |= _under("markov_head", _weights(markov_w1=markov, markov_w2=markov))
    last |= _under("confidence_head", _weights(proj=(1, hidden + c.dspark_markov_rank)))
    return shapes | _under("mtp.0", first) | _under(f"mtp.{c.n_mtp_layers - 1}", last)


def _v4(c: SimpleNamespace) -> Shapes:
    hidden, table = (c.hidden_size,), (c.vocab_size, c.hidden_size)
    head = _weights(norm=hidden, head=table) | _hyper_connection(c, "head", c.hc_mult, 1)
    shapes = _weights(embed=table) | head
    for number, ratio in enumerate(c.compress_ratios[: c.num_hidden_layers]):
        shapes |= _under(f"layers.{number}", _v4_layer(c, ratio))
    if hasattr(c, "dspark_block_size"):
        return shapes | _dspark(c)
    mtp = _weights(enorm=hidden, hnorm=hidden, e_proj=hidden * 2, h_proj=hidden * 2) | {"emb.tok_emb.weight": table}
    return shapes | _under("mtp.0", _v4_layer(c, 0) | head | mtp)


def _v41_layer(c: SimpleNamespace, number: int, ratio: int) -> Shapes:
    own: Shapes = {}
    if number in c.kv_source_layer_ids:
        states = c.head_dim, c.hidden_size
        gate = _weights(wgate=states) if ratio > 1 else {}
        own |= _under("compressor", _weights(wkv=states, norm=(c.head_dim,)) | gate)
        own |= _under("indexer", _weights(wk=(c.index_head_dim, c.head_dim), k_norm=(c.index_head_dim,)))
    if number in c.index_source_layer_ids:
        own |= _under("indexer", _indexer_queries(c))
    return _v4_layer(c, 0) | _under("attn", own)


def _v41(c: SimpleNamespace) -> Shapes:
    table = c.vocab_size, c.hidden_size
    shapes = _weights(embed=table, norm=(c.hidden_size,), head=table)
    shapes |= dict.fromkeys(("image_start", "image_newline", "image_end"), (c.hidden_size,))  # vLLM loads these
    for number, ratio in enumerate(c.compress_ratios):
        shapes |= _under(f"layers.{number}", _v41_layer(c, number, ratio))
    return shapes


def _linear_attention(c: SimpleNamespace) -> Shapes:
    hidden, heads, size = c.hidden_size, c.linear_num_heads, c.linear_head_dim
    width = heads * size
    shapes = _weights(b_proj=(heads, hidden), o_norm=(size,), o_proj=(hidden, width))
    for part in "qkv":
        shapes |= _weights(**{f"{part}_proj": (width, hidden), f"{part}_conv1d": (width, 1, c.linear_conv_kernel_dim)})
    for gate in "fg":
        shapes |= _weights(**{f"{gate}_a_proj": (size, hidden), f"{gate}_b_proj": (width, size)})
    return shapes | {"A_log": (heads,), "dt_bias": (width,)}


def _glm53(c: SimpleNamespace) -> Shapes:
    table = c.vocab_size, c.hidden_size
    text = _weights(embed_tokens=table, norm=(c.hidden_size,))
    pooling = {"ape": (c.index_kpool, c.index_head_dim), "gate": (c.index_head_dim, c.hidden_size)}
    for number, kind in enumerate(c.layer_types):
        layer = _v32_layer(c, number)
        if kind == "linear_attention":
            layer = _without("self_attn.", layer) | _under("self_attn", _linear_attention(c))
        else:
            layer |= {f"self_attn.indexer.index_kpool_compress_{name}": shape for name, shape in pooling.items()}
        text |= _under(f"layers.{number}", layer)
    return _weights(lm_head=table) | _under("model.language_model", text)


def _without(prefix: str, shapes: Shapes) -> Shapes:
    return {name: shape for name, shape in shapes.items() if not name.startswith(prefix)}


def _hy4(c: SimpleNamespace) -> Shapes:
    table, heads, streams = (c.vocab_size, c.hidden_size), c.num_attention_heads, c.hc_mult
    model = _weights(embed_tokens=table, norm=(c.hidden_size,))
    model |= _under("hc_head", _hyper_connection(c, "head", streams, 1))
    own = _weights(linear_gate=(heads * c.v_head_dim, c.hidden_size)) | {"learnable_sink_param": (heads,)}
    mixes = {"hc_fn": (2 * streams, streams * c.hidden_size), "hc_base": (2 * streams,), "hc_scale": (2,)}
    for number, indexer in enumerate(c.indexer_types):
        layer = _v32_layer(c, number) | _under("self_attn", own)
        layer |= _under("hc_attn_layer.hc_pre", mixes) | _under("hc_mlp_layer.hc_pre", mixes)
        model |= _under(f"layers.{number}", layer if indexer == "full" else _without("self_attn.indexer.", layer))
    return _weights(lm_head=table) | _under("model", model)
