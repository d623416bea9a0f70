"""The process on loopback that SGLang's server tests start."""

import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import requests

from atom_backend.accuracy.clients import Answer
from atom_backend.accuracy.kernel_checks import builds_in
from atom_backend.accuracy.parity import mean_error
from tests.servers import START_SECONDS


class BaseServer:
    """A subclass calls `start`, and has `ask(prompt, new_tokens, salt)`."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.caches, self.log_path = folder / "caches", folder / "server.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, command, environment, cold):
        """A cold server has empty kernel caches of its own."""
        environment = {
            **os.environ,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
            **environment,
        }
        if cold:
            environment |= {"XDG_CACHE_HOME": str(self.caches), "TRITON_CACHE_DIR": str(self.caches / "triton")}
        self._started = time.monotonic()
        with self.log_path.open("w") as log:
            self._process = self.spawn(command, env=environment, stdout=log, stderr=log)

    spawn = subprocess.Popen

    def stop(self):
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
            self._process.wait()

    def wait_until_ready(self):
        """Returns the seconds that the start took."""
        while self._process.poll() is None and time.monotonic() - self._started < START_SECONDS:
            with suppress(requests.RequestException):
                if requests.get(f"{self.url}/health", timeout=5).ok:
                    return time.monotonic() - self._started
            time.sleep(0.5)
        raise RuntimeError(f"the server did not start:\n{self.log_path.read_text()[-6000:]}")

    def post(self, path, body, headers=None):
        reply = requests.post(self.url + path, json=body, headers=headers, timeout=300)
        assert reply.ok, f"{reply.text}\n{self.log_path.read_text()[-6000:]}"
        return reply.json()

    def answer(self, prompts, new_tokens, salt):
        """Sends all at once. Prompts share cached prefixes only under one salt. Gives (tokens, log-probabilities)."""
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(lambda prompt: Answer(*self.ask(prompt, new_tokens, salt)), prompts))

    def error(self, prompts, new_tokens, salt):
        return mean_error(self, self.model.judge, prompts, new_tokens, salt)

    def our_builds(self):
        """What the log says that we built, and what of ours Triton has written to a cold server's cache."""
        logged = builds_in(self.log_path.read_text())
        return logged + sorted(str(path) for path in self.caches.rglob("atom_*.cubin"))
