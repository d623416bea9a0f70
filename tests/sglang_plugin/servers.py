"""Real `sglang serve` processes, and a client for them."""

import collections
import importlib
import json
import os
import runpy
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.sglang_plugin import without_gpu
from tests.sglang_plugin.process import BaseServer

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


class Server(BaseServer):
    """Starts at once. `counts` sums what the replies say of cached tokens and of drafts."""

    def __init__(self, model, folder, arguments, environment, cold=False):
        super().__init__(model, folder)
        self._replies, self._admin_key = [], secrets.token_hex()
        command = [
            *(sys.executable, "-m", "tests.sglang_plugin.serve", "--model-path", str(model.folder)),
            *("--host", "127.0.0.1", "--port", str(self.port), "--log-level-http", "warning"),
            *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--admin-api-key", self._admin_key),
            *arguments,
        ]
        environment = {
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PROBE_RESULT": str(folder / "probe.json"),
            **environment,
        }
        self.start(command, environment, cold)

    def probe(self, name):
        return self._probe_ranks(name)[0]

    def _probe_ranks(self, name):
        results = self.folder / "probe.json"
        results.write_text("")
        self.post("/set_internal_state", {"server_args": {name: 0}}, {"Authorization": f"Bearer {self._admin_key}"})
        return [json.loads(line) for line in results.read_text().splitlines()]

    def ask(self, prompt, new_tokens, salt):
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "extra_key": salt}
        reply = self.post("/generate", body)["meta_info"]
        self._replies.append(reply)
        return [entry[1] for entry in reply["output_token_logprobs"]], [
            entry[0] for entry in reply["output_token_logprobs"]
        ]

    def counts(self):
        """Since the last call."""
        replies, self._replies = self._replies, []
        counts = sum(map(collections.Counter, self._probe_ranks("seen")), collections.Counter())
        for name in ("cached_tokens", "spec_num_correct_drafts", "spec_num_proposed_drafts"):
            counts[name] = sum(reply.get(name, 0) for reply in replies)
        return counts


class CpuServer(Server):
    """Our kernels run in Triton's interpreter."""

    def __init__(self, model, folder, arguments, environment):
        environment = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **environment}
        super().__init__(
            model, folder, [*SMALL_ON_CPU, "--skip-server-warmup", "--sleep-on-idle", *arguments], environment
        )

    def spawn(self, command, env, stdout, stderr):
        process = without_gpu.fresh.Process(target=_run_module, args=(command[2], command[3:], env, stdout.name))
        process.start()
        return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode, kill=process.kill, wait=process.join)


def _run_module(module, arguments, environment, log_path):
    """`python -m module arguments`, in this process."""
    importlib.import_module("tests.sglang_plugin.cpu_engine")
    os.environ |= environment
    with Path(log_path).open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
