"""Which of a prefill's rows each attention rank takes. `serving/sharding.py` chooses; this says when it may.

Everything read here is alike on all ranks of the group: one that alone skipped a collective would hang the others.
"""

import functools
import os
from typing import Any

import sglang
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.runtime_context import get_parallel

from atom_backend.serving import sharding
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import DEEPSEEK_V4, DEEPSEEK_V32
from atom_sglang.contract import CONTRACT, SGLANG

_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer"

_exchanges: dict[torch.device, sharding.Exchange] = {}


def group() -> Any:
    return get_parallel().attn_tp_group


def is_available() -> bool:
    """A lone rank has no communicator, and the indexers of SGLang 0.5 cannot be given a run of rows."""
    return not sglang.__version__.startswith("0.") and group().get_available_pynccl_comm() is not None


def may_shard(serving: ServingConfig) -> bool:
    """Other families' indexers and attention take other routes. Context parallelism has divided the rows already."""
    is_ours = serving.sparse_attention in (DEEPSEEK_V32.sparse, DEEPSEEK_V4.sparse)
    return is_ours and not serving.context_parallel and is_available()


def layer_of(runner: Any, compress_ratio: int = 1, **attention: int) -> sharding.Layer:
    model = runner.model_config.hf_text_config
    return sharding.Layer(group().world_size, model.index_n_heads, model.index_topk, compress_ratio, **attention)


def in_graph() -> bool:
    return bool(SGLANG.find(f"{_INDEXER}:get_is_capture_mode")())


def shards_of(layer: sharding.Layer | None, forward_batch: Any) -> sharding.Shards | None:
    """In a prefill graph, V3.2's indexer and attention run between the captured pieces, with the step's own lengths."""
    if layer is None or not forward_batch.forward_mode.is_extend_without_speculative() or is_cp_active(forward_batch):
        return None
    if in_graph() and os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") == "0":  # no collective may follow a running graph
        return None
    return sharding.choose(layer, tuple(forward_batch.seq_lens_cpu.tolist()), tuple(forward_batch.extend_seq_lens_cpu))


def needs_every_pick(runner: Any) -> bool:
    """Whether more than attention reads the picks: the client, the next pipeline stage, or a draft's later steps."""
    args = runner.server_args
    shared = args.enable_return_indexer_topk or envs.SGLANG_DSA_TOPK_BROADCAST.get()
    return bool(shared or args.pp_size > 1 or runner.is_draft_worker)


def reserve_exchange(runner: Any, serving: ServingConfig, heads: int, tokens: int, device: torch.device) -> int:
    """Returns the most rows that a rank may attend with every rank's heads; 0 if it never will.

    The number of heads decides attention's tiles, and so its bits: a batch-invariant server keeps to one.
    """
    attention, model = serving.sparse_attention, runner.model_config
    if not (attention and attention.shards_queries and may_shard(serving)):
        return 0
    if serving.batch_invariant or needs_every_pick(runner):
        return 0
    widths = {"q_width": model.kv_lora_rank + model.qk_rope_head_dim, "out_width": model.kv_lora_rank}
    layer = sharding.with_exchange(layer_of(runner, heads=heads, **widths), tokens)
    if layer.exchange_rows:
        _exchanges[device] = exchange = sharding.Exchange(layer, model.dtype, device)
        # NCCL allocates a connection's buffers when it is first used, and uses more connections for large messages.
        sizes = [len(exchange.sent) // layer.ranks] * layer.ranks
        _all_to_all(exchange.received[: sum(sizes)], exchange.sent[: sum(sizes)], sizes, sizes)
    return layer.exchange_rows // layer.ranks


def exchange_for(runner: Any, device: torch.device) -> sharding.Exchange | None:
    return None if runner.is_draft_worker else _exchanges.get(device)


def _all_to_all(received: torch.Tensor, sent: torch.Tensor, received_sizes: list[int], sent_sizes: list[int]) -> None:
    torch.distributed.all_to_all_single(received, sent, received_sizes, sent_sizes, group=group().device_group)


def attend(exchange: sharding.Exchange, q: Any, shards: sharding.Shards, attend_rows: Any) -> torch.Tensor:
    """`attend_rows(rows, q, out)` gets this rank's run of rows."""
    rank = group().rank_in_group
    return exchange.attend(q, shards, rank, _all_to_all, functools.partial(attend_rows, shards.rows(rank)))


def shard_indexers(model: torch.nn.Module, layer: sharding.Layer) -> None:
    """V3.2's and GLM-5's have the loop and the gather, and ask `_indexer_tp_split` for the rows."""
    share = SGLANG.require(f"{_INDEXER}:_IndexerTpSplit", ["group", "row_lo", "row_hi", "rows_per_rank", "gather"])

    def choose_rows(forward_batch: Any, q_offset: int, shard_q_bounds: Any = None) -> Any:
        """`q_offset` counts the rows. `shard_q_bounds` comes only with a kernel of SGLang's that we replace."""
        if (shards := shards_of(layer, forward_batch)) is None or shards.bounds[-1] != q_offset:
            return None
        rows = shards.rows(group().rank_in_group)
        return share(group(), rows.start, rows.stop, shards.sizes, gather=not shards.attention)

    stock = SGLANG.find(f"{_INDEXER}:Indexer")
    for indexer in model.modules():
        if isinstance(indexer, stock):
            CONTRACT.assign(indexer, "_indexer_tp_split", choose_rows)
