"""Plants faults in a running server of either engine, from a plugin that only the tests install.

Each fault is a tensor operation that a flag on the device arms, so it also acts inside a captured graph.
"""

import functools
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

NAMES = ("split", "merge", "top-k", "second-cache", "sink", "scale", "sharing", "exchange")


class Faults:
    """The test's side. Give `environment` to the server."""

    def __init__(self, folder):
        metadata = folder / "atom_faults-0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: atom-faults\nVersion: 0\n")
        groups = "vllm.general_plugins", "sglang.srt.plugins"
        (metadata / "entry_points.txt").write_text("".join(f"[{g}]\nfaults = {__name__}:install\n" for g in groups))
        self._switch = folder / "planted"
        self._switch.write_text("")
        path = [str(folder), str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(path), "PLANTED_FAULT": str(self._switch)}

    @contextmanager
    def planted(self, name):
        assert name in NAMES
        self._switch.write_text(name)
        try:
            yield
        finally:
            self._switch.write_text("")


_flags = {}


def _armed(name, device):
    """Any call outside a graph, such as a request's prefill, brings all the flags up to date."""
    if device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
        planted = Path(os.environ["PLANTED_FAULT"]).read_text()
        for each in NAMES:
            if each not in _flags:
                with torch.inference_mode(False):
                    _flags[each] = torch.zeros((), dtype=torch.bool, device=device)
            _flags[each].fill_(each == planted)
    return _flags[name]


def _as_base_2(lse):
    return torch.where(_armed("merge", lse.device), lse * 0.693, lse)


def _merge_states(merge, out_a, lse_a, *args, **kwargs):
    return merge(out_a, _as_base_2(lse_a), *args, **kwargs)


def _mla_prefill(prefill, q, *args, **kwargs):
    """Where prefill folds in an earlier chunk's state, it is the merge."""
    _armed("merge", q.device)
    if state := kwargs.get("state"):
        state[1].copy_(_as_base_2(state[1]))
    return prefill(q, *args, **kwargs)


def _topk_transform(pick, scores, *args, **kwargs):
    """Every tenth key is overlooked, so a tenth of the picks are lost."""
    scores[:, 9::10].masked_fill_(_armed("top-k", scores.device), -torch.inf)
    return pick(scores, *args, **kwargs)


def _sparse_mla(attend, q, kv_cache, *args, extra=None, sink=None, **kwargs):
    """No pick of the second cache counts; the sinks get no weight; the logits are a tenth too large."""
    device = kv_cache.device
    _break_shardq()
    factor = 1 + 0.1 * _armed("scale", device)  # `scale` is a number on the host, which a graph would keep
    q = q * factor if isinstance(q, torch.Tensor) else tuple(part * factor for part in q)
    if extra is not None:
        extra = extra[0], extra[1].masked_fill(_flags["second-cache"], -1), extra[2]
    if sink is not None:
        sink = sink.masked_fill(_flags["sink"], -torch.inf)
    return attend(q, kv_cache, *args, extra=extra, sink=sink, **kwargs)


def _late_by_a_row(rows):
    return torch.where(_armed("exchange", rows.device), rows.roll(1, 0), rows)


def _with_late_rows(exchange):
    """Each row of a sharded prefill gets the result for the row before it."""
    return lambda *args, **kwargs: _late_by_a_row(exchange(*args, **kwargs))


def _gather_picks(gather, picks, shards, rank, all_gather):
    gather(picks, shards, rank, _with_late_rows(all_gather))


def _break_shardq():
    """vLLM's own exchange, which V3.2's layer imports long after the plugins load."""
    layer = sys.modules.get("vllm.models.deepseek_v32.attention")
    if layer and layer.unshard_out.__module__ != __name__:
        layer.unshard_out = _with_late_rows(layer.unshard_out)


def _update(update, plan, *args, **kwargs):
    """The schedule says that no request has more than two splits, so the later ones are lost.

    Or a bundle's member is said to have all but its last tile in common with the one before it.
    """
    update(plan, *args, **kwargs)
    counts = plan.state.boundaries[:, 4]
    counts.copy_(torch.where(_armed("split", counts.device), counts.clamp(max=1), counts))
    if bundler := plan.state.bundler:
        first_tiles, end_tiles = bundler.members[:, 2], bundler.members[:, 3]
        first_tiles.copy_(torch.where(_flags["sharing"] & (first_tiles > 0), end_tiles - 1, first_tiles))


@functools.cache
def install():
    """The server's side. It runs before the plugins import these names, which they do only to build a backend."""
    import atom_backend
    from atom_backend.ops.indexer import slabs
    from atom_backend.serving import sharding

    for broken in _merge_states, _mla_prefill, _topk_transform, _sparse_mla:
        name = broken.__name__.removeprefix("_")
        setattr(atom_backend, name, functools.partial(broken, getattr(atom_backend, name)))
    slabs.topk_transform = atom_backend.topk_transform
    sharding.gather_picks = functools.partial(_gather_picks, sharding.gather_picks)
    sharding.Exchange.attend = _with_late_rows(sharding.Exchange.attend)
    update = atom_backend.DecodePlan.update
    atom_backend.DecodePlan.update = lambda *args, **kwargs: _update(update, *args, **kwargs)
