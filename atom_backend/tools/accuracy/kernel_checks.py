"""Whether a server ran our kernels, by its log and the engine's own profiler, and whether any was built late."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from atom_backend.tools.accuracy import sharding
from atom_backend.tools.accuracy.clients import Tokens
from atom_backend.tools.accuracy.identity import LogWitness, latest_start
from atom_backend.tools.accuracy.parity import random_prompts
from atom_backend.tools.accuracy.processes import read_log
from atom_backend.tools.accuracy.profiles import Launch, profile, write_launches
from atom_backend.tools.accuracy.results import Check
from atom_backend.tools.accuracy.servers import Server

# V4's cache writers in SGLang, which stay the engine's, have names such as `fused_norm_rope_flashmla`.
STOCK_KERNELS = re.compile(
    r"^(?!atom_|.*norm_rope)(_fwd_\w*kernel|.*(flash_?(attn|mla|fwd)|fmha|merge_?(attn_)?state|mla_combine|get_mla_meta"
    r"|sparse_attn_fwd|(cooperative|persistent)_?topk|topKPerRow|topk_main))",
    re.IGNORECASE,
)
# DeepGEMM's, but for the one that plans their work. They are stock only where the log names our indexer.
STOCK_SCORING = re.compile(r"mqa_logits(?!_metadata)")
# Not the kernels that schedule, combine or unpack for these.
_OUR_ATTENTION = re.compile(r"atom_(decode|sparse|prefill)_(hopper(_fp8)?|portable)\b")
_RAN, _NOT_LATE = "our kernels ran", "no compile after start-up"


def builds_in(log: str) -> list[str]:
    """Every variant is logged on first use, whether it was compiled or found in the disk cache."""
    return re.findall(r"built kernel (.*)", log)


def decision_in(log: str) -> str | None:
    """What the support check said would run."""
    return next(iter(re.findall(r"atom's kernels: (.*)", log)), None)


def judge_profile(kernels: set[str], *, only_ours: bool, our_indexer: bool = False) -> Check:
    ours = sorted(name for name in kernels if name.startswith("atom_"))
    patterns = [STOCK_KERNELS, STOCK_SCORING] if our_indexer else [STOCK_KERNELS]
    stock = sorted({name[:80] for name in kernels if any(each.search(name) for each in patterns)})
    if not any(map(_OUR_ATTENTION.match, ours)):
        return Check(_RAN, False, f"none of the {len(kernels)} kernels in a profile is our attention")
    if only_ours and stock:
        return Check(_RAN, False, f"a profile also shows stock kernels: {', '.join(stock)}")
    return Check(_RAN, True, f"a profile shows {', '.join(ours)}")


def judge_ranks(ranks: Sequence[Sequence[Launch]], *, only_ours: bool, our_indexer: bool = False) -> Check:
    for rank, launches in enumerate(ranks):
        check = judge_profile({launch.kernel for launch in launches}, only_ours=only_ours, our_indexer=our_indexer)
        if not check.passed:
            return replace(check, detail=f"on rank {rank}, {check.detail}")
    return replace(check, detail=f"on each of {len(ranks)} ranks; on the last, {check.detail}")


class KernelWatch:
    """Create it once the server is ready. Each rank's launches are kept in `folder`."""

    def __init__(self, server: Server, folder: Path | None = None) -> None:
        self._server, self._folder, self._witness = server, folder, None
        logs = self._logs()
        if server.process is None and server.log_path:  # it has been up for a while
            self._witness = LogWitness(server.client, server.log_path)
            logs = re.split(r"Application startup complete|The server is fired up", logs[0])[:1]
        self._builds_when_ready = [len(builds_in(log)) for log in logs]

    def _logs(self) -> list[str]:
        server = self._server
        logs = [read_log(node.log_path) if node.log_path else "" for node in server.nodes]
        return logs if server.process else [latest_start(logs[0], server.client.engine)]

    def checks(self, prompts: Sequence[Tokens], *, only_ours: bool, sharded_model: str | None = None) -> list[Check]:
        """With the random model whose prefill must be sharded, the last prompt gives the length for that."""
        doubt = self._witness.doubt() if self._witness else None
        if doubt or self._server.log_path is None:
            checks = [Check(name, None, doubt or "needs --server-log") for name in (_RAN, _NOT_LATE)]
        else:
            ran, *further = self._what_ran(prompts, only_ours, sharded_model)
            checks = [ran, self._late_builds(), *further]
        if sharded_model and checks[-1].name != sharding.NAME:
            checks.append(Check(sharding.NAME, None, "needs the profile of a server that this command starts on a GPU"))
        return checks

    def _what_ran(self, prompts: Sequence[Tokens], only_ours: bool, sharded_model: str | None) -> list[Check]:
        server, logs, salt = self._server, self._logs(), f"profile {time.time()}"
        if None in (decisions := list(map(decision_in, logs))):
            start = f"rank {decisions.index(None)}'s log" if server.followers else "the latest start"
            return [Check(_RAN, False, f"{start} does not name atom's kernels: is atom chosen, and INFO logged?")]
        if server.profile_folder is None or "on Triton interpreter" in logs[0]:
            return [Check(_RAN, True, f"the log names {decisions[0]}")]
        if sharded_model:
            prompts = [random_prompts([5], seed=3)[0], sharding.long_prompt(len(prompts[-1]))]
            server.client.answer([prompts[-1][: sharding.HEAD_TOKENS]], 2, salt)
            before = server.client.totals()
        elif server.ranks > 2:  # so that no data-parallel rank is idle
            prompts = [*prompts, *random_prompts([len(prompts[0])] * (server.ranks - 2), seed=6)]
        ranks = profile(server, prompts, salt)
        if self._folder:
            write_launches(ranks, self._folder)
        our_indexer = " indexer" in str(decisions[0])
        demands = {"only_ours": only_ours, "our_indexer": our_indexer}
        if server.ranks == 1:  # the flags may still start replicas, of which some stay idle
            return [judge_profile({launch.kernel for rank in ranks for launch in rank}, **demands)]
        checks = [judge_ranks(ranks, **demands)]
        if sharded_model:
            tokens = sum(map(len, prompts)) - (server.client.totals() - before)["cached"]
            layers = sharding.scoring_layers(sharded_model)
            checks.append(sharding.judge_sharding(ranks, tokens, layers, our_indexer=our_indexer))
        return checks

    def _late_builds(self) -> Check:
        late = [
            f"{build} on rank {rank}" if self._server.followers else build
            for rank, log in enumerate(self._logs())
            for build in builds_in(log)[self._builds_when_ready[rank] :]
        ]
        early = " and ".join(map(str, self._builds_when_ready))
        detail = f"{len(late)} built late: {'; '.join(late[:3])}" if late else f"{early} built before"
        return Check(_NOT_LATE, not late, detail)
