"""Whether a server ran our kernels, by its log and the engine's own profiler, and whether any was built late."""

import gzip
import json
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from atom_backend.tools.accuracy.clients import Tokens
from atom_backend.tools.accuracy.identity import LogWitness, latest_start
from atom_backend.tools.accuracy.processes import read_log
from atom_backend.tools.accuracy.results import Check
from atom_backend.tools.accuracy.servers import Server

# V4's cache writers in SGLang, which stay the engine's, have names such as `fused_norm_rope_flashmla`.
STOCK_KERNELS = re.compile(
    r"^(?!atom_|.*norm_rope)(_fwd_\w*kernel|.*(flash_?(attn|mla|fwd)|fmha|merge_?(attn_)?state|mla_combine|get_mla_meta"
    r"|sparse_attn_fwd|(cooperative|persistent)_?topk|topKPerRow|topk_main))",
    re.IGNORECASE,
)
# Not the kernels that schedule, combine or unpack for these.
_OUR_ATTENTION = re.compile(r"atom_(decode|sparse|prefill)_(hopper(_fp8)?|portable)\b")
_RAN, _NOT_LATE = "our kernels ran", "no compile after start-up"


def builds_in(log: str) -> list[str]:
    """Every variant is logged on first use, whether it was compiled or found in the disk cache."""
    return re.findall(r"built kernel (.*)", log)


def decision_in(log: str) -> str | None:
    """What the support check said would run."""
    return next(iter(re.findall(r"atom's kernels: (.*)", log)), None)


def profiled_kernels(server: Server, prompts: Sequence[Tokens]) -> set[str]:
    """The names of the GPU kernels that answer these prompts, those in CUDA graphs included."""
    folder = server.profile_folder
    assert folder is not None
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        server.client.start_profile(folder)
        server.client.answer(prompts, 8, f"profile {time.time()}")
        server.client.stop_profile()
        return _read_traces(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _read_traces(folder: Path, patience_s: float = 60) -> set[str]:
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        try:
            traces = [json.loads(gzip.decompress(path.read_bytes())) for path in folder.rglob("*.trace.json.gz")]
        except (OSError, EOFError, ValueError):  # a rank is still writing
            traces = []
        if traces:
            return {event["name"] for trace in traces for event in trace["traceEvents"] if event.get("cat") == "kernel"}
        time.sleep(1)
    raise RuntimeError(f"the engine's profiler wrote no trace within {patience_s:g} s")


def judge_profile(kernels: set[str], *, only_ours: bool) -> Check:
    ours = sorted(name for name in kernels if name.startswith("atom_"))
    stock = sorted({name[:80] for name in kernels if STOCK_KERNELS.search(name)})
    if not any(map(_OUR_ATTENTION.match, ours)):
        return Check(_RAN, False, f"none of the {len(kernels)} kernels in a profile is our attention")
    if only_ours and stock:
        return Check(_RAN, False, f"a profile also shows stock kernels: {', '.join(stock)}")
    return Check(_RAN, True, f"a profile shows {', '.join(ours)}")


class KernelWatch:
    """Create it once the server is ready."""

    def __init__(self, server: Server) -> None:
        self._server, self._witness = server, None
        log = self._log()
        if server.process is None and server.log_path:  # it has been up for a while
            self._witness = LogWitness(server.client, server.log_path)
            log = re.split(r"Application startup complete|The server is fired up", log)[0]
        self._builds_when_ready = len(builds_in(log))

    def _log(self) -> str:
        server = self._server
        log = read_log(server.log_path) if server.log_path else ""
        return log if server.process else latest_start(log, server.client.engine)

    def checks(self, prompts: Sequence[Tokens], *, only_ours: bool) -> list[Check]:
        doubt = self._witness.doubt() if self._witness else None
        if doubt or self._server.log_path is None:
            return [Check(name, None, doubt or "needs --server-log") for name in (_RAN, _NOT_LATE)]
        log = self._log()
        if not (decision := decision_in(log)):
            ran = Check(_RAN, False, "the latest start does not name atom's kernels: is atom chosen, and INFO logged?")
        elif self._server.profile_folder is None or "on Triton interpreter" in log:
            ran = Check(_RAN, True, f"the log names {decision}")
        else:
            ran = judge_profile(profiled_kernels(self._server, prompts), only_ours=only_ours)
        late = builds_in(self._log())[self._builds_when_ready :]
        detail = f"{len(late)} built late: {'; '.join(late[:3])}" if late else f"{self._builds_when_ready} built before"
        return [ran, Check(_NOT_LATE, not late, detail)]
