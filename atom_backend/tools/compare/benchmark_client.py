"""Hands traffic to the process that holds the engine's benchmark client, and checks that all of it was served."""

import itertools
import json
import re
import secrets
import sys
import time
from pathlib import Path

from atom_backend.tools.accuracy.clients import Client
from atom_backend.tools.accuracy.processes import ProcessGroup
from atom_backend.tools.accuracy.servers import Progress
from atom_backend.tools.compare.loads import Traffic
from atom_backend.tools.compare.results import METRICS, Figures

STALL_S = 1800
_ENVIRONMENT = {
    "no_proxy": "*",  # a proxy cannot reach our loopback
    "API_KEY": "",  # SGLang's client would send it
    "SGLANG_IS_IN_CI": "0",  # or it would flush the server's cache
}
_PROGRESS_BAR = re.compile(rb"\| *(\d+)/\d+ \[")


class LoadFailed(RuntimeError):
    def __init__(self, reason: str, log_path: Path | None) -> None:
        super().__init__(reason)
        self.log_path = log_path


class BenchmarkClient:
    """Returns at once. Jobs pass through `folder`, with their keys, so only its owner may read it."""

    def __init__(self, engine: str, folder: Path, log_path: Path) -> None:
        self._folder, self._numbers = folder, itertools.count()
        command = [sys.executable, "-m", f"{__package__}.client_process", engine, str(folder)]
        self.process = ProcessGroup(command, _ENVIRONMENT, log_path)

    def check_alive(self) -> None:
        if (status := self.process.exit_status) is not None:
            raise LoadFailed(f"the engine's benchmark client exited with status {status}", self.process.log_path)

    def apply(self, traffic: Traffic, server: Client, server_log: Path | None, progress: Progress) -> Figures:
        """Under a salt of its own, so that no other pass has left any of it in the prefix cache."""
        number, requests = next(self._numbers), len(traffic.own)
        job = {"url": server.url, "api_key": server.api_key, "model": next(server.model_names())}
        job |= {"salt": secrets.token_hex(8), **traffic._asdict()}
        with self.process.log_path.open("rb") as log:
            log.seek(0, 2)
            (self._folder / "unfinished-job").write_text(json.dumps(job))
            (self._folder / "unfinished-job").rename(self._folder / f"job-{number}.json")
            done, deadline = 0, time.monotonic() + STALL_S
            while not (path := self._folder / f"result-{number}.json").exists():
                self.check_alive()
                if (latest := max(map(int, _PROGRESS_BAR.findall(log.read())), default=0)) > done:
                    done, deadline = latest, time.monotonic() + STALL_S
                if time.monotonic() > deadline:
                    raise LoadFailed(f"{server.url} finished no request for {STALL_S} s", server_log)
                progress(f"{done} of {requests} requests")
                time.sleep(0.1)
        result, tokens = json.loads(path.read_bytes()), sum(traffic.output_tokens)
        if (result["completed"], result["total_output_tokens"]) != (requests, tokens):
            counts = f"{result['completed']} of {requests} requests, {result['total_output_tokens']} of {tokens} tokens"
            errors = [error.strip().splitlines()[-1] for error in result["errors"] if error and error.strip()]
            raise LoadFailed(": ".join([f"{server.url} finished {counts}", *errors[:1]]), server_log)
        if not all(result[metric.key] > 0 for metric in METRICS):
            raise LoadFailed(f"{server.url} did not stream its answers, so its tokens cannot be timed", server_log)
        return {metric.key: float(result[metric.key]) for metric in METRICS}
