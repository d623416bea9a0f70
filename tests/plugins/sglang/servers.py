"""Real `sglang serve` processes, with the tests' probes."""

import collections
import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from atom_backend.tools.accuracy.processes import ProcessGroup
from tests.helpers.servers import BaseServer
from tests.plugins.sglang import without_gpu

ATOM = ["--attention-backend", "atom"]
FP8 = ["--kv-cache-dtype", "fp8_e4m3"]
STOCK = ["--attention-backend", "triton"]
NO_GRAPHS = ["--cuda-graph-backend-decode", "disabled", "--cuda-graph-backend-prefill", "disabled"]
SMALL_ON_CPU = [
    *("--device", "cpu", "--max-total-tokens", "4096", "--context-length", "512", "--max-running-requests", "4"),
    *("--chunked-prefill-size", "128", "--cuda-graph-bs-decode", "4"),
    *("--cuda-graph-backend-prefill", "breakable", "--cuda-graph-bs-prefill", "24"),
]


def eagle(model, *, own_draft):
    """Flags for EAGLE, with the whole model as its draft, or with an MTP layer of dummy weights."""
    folder = model.folder / ("sglang-draft" if own_draft else "sglang-mtp")
    return [
        *("--speculative-algorithm", "EAGLE", "--speculative-num-steps", "3"),
        *("--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"),
        *("--speculative-draft-model-path", str(folder)),
        *(() if own_draft else ("--speculative-draft-load-format", "dummy")),
    ]


def most_chunks(counts):
    """Into which one batch's prefixes were cut."""
    return max((int(key.split()[0]) for key in counts if key.endswith(" chunks")), default=0)


class _Probed(ProcessGroup):
    def _spawn(self, command, environment, log):
        return self.launch([*command[:2], "tests.plugins.sglang.serve", *command[3:]], environment, log)

    launch = ProcessGroup._spawn


class Server(BaseServer):
    """Starts at once."""

    engine, launcher = "sglang", _Probed

    def __init__(self, model, folder, arguments, environment, cold=False):
        super().__init__(model, folder)
        self._counted = collections.Counter()
        flags = ["--sampling-backend", "pytorch", "--grammar-backend", "none"]
        self.start([*flags, *arguments], {"PROBE_RESULT": str(folder / "probe.json"), **environment}, cold)

    def probe(self, name):
        return self._probe_ranks(name)[0]

    def _probe_ranks(self, name):
        results = self.folder / "probe.json"
        results.write_text("")
        self.client.administer("/set_internal_state", {"server_args": {name: 0}})
        return [json.loads(line) for line in results.read_text().splitlines()]

    def counts(self):
        """What the scheduler did since the last call, and the tokens `cached`, `drafted` and `accepted`."""
        before, self._counted = self._counted, self.client.totals()
        return sum(map(collections.Counter, self._probe_ranks("seen")), self._counted - before)


def fork_server(command, environment, log):
    """Runs `python -m module arguments` in a fork of a process that has SGLang imported."""
    process = without_gpu.fresh.Process(target=_run_module, args=(command[2], command[3:], environment, log.name))
    process.start()
    return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode)


class _Forked(_Probed):
    launch = staticmethod(fork_server)


class CpuServer(Server):
    """Our kernels run in Triton's interpreter."""

    launcher = _Forked

    def __init__(self, model, folder, arguments, environment):
        environment = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **environment}
        super().__init__(
            model, folder, [*SMALL_ON_CPU, "--skip-server-warmup", "--sleep-on-idle", *arguments], environment
        )


def _run_module(module, arguments, environment, log_path):
    os.setsid()
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)[:1]  # where a test's own plugin is declared
    importlib.import_module("tests.plugins.sglang.cpu_engine")
    os.environ |= environment
    with Path(log_path).open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
