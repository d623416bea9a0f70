"""Starts an engine's server on loopback, waits for it, and stops it."""

import errno
import json
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from atom_backend.tools.accuracy.clients import CLIENTS, Client
from atom_backend.tools.accuracy.flags import read_flags, values_of
from atom_backend.tools.accuracy.processes import ProcessGroup, log_tail

LOOPBACK = "127.0.0.1"
# The engines' ranks would otherwise listen for each other on the machine's outer address.
_ENVIRONMENT = {
    "VLLM_HOST_IP": LOOPBACK,
    "SGLANG_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"

Progress = Callable[[str], None]


class NeverCameUp(RuntimeError):
    def __init__(self, reason: str, log_path: Path | None = None) -> None:
        super().__init__(reason)
        self.log_path = log_path


@dataclass
class Server:
    """One that was already up has no process and no profile folder, and perhaps no log."""

    client: Client
    log_path: Path | None = None
    process: ProcessGroup | None = None
    profile_folder: Path | None = None
    rendezvous_file: Path | None = None
    ranks: int = 1
    followers: list["Server"] = field(default_factory=list)  # ranks 1 and up, where each is a node of its own
    first_exit: tuple[str, Path] | None = None  # what `stopping_together` saw, and that rank's log

    @property
    def nodes(self) -> list["Server"]:
        return [self, *self.followers]

    @contextmanager
    def stopping_together(self) -> Iterator[None]:
        """When one rank exits, the others would wait for it in a collective, and our requests for them."""
        done, processes = threading.Event(), [node.process for node in self.nodes if node.process]

        def watch() -> None:
            while not self.first_exit:
                last = done.wait(0.1)
                for rank, process in enumerate(processes):
                    if (status := process.exit_status) is not None:
                        self.first_exit = f"rank {rank} exited with status {status}", process.log_path
                if last:
                    return
            for process in processes:
                process.stop()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def wait_until_ready(
        self, timeout_s: float, progress: Progress = lambda _: None, hide: Callable[[str], str] = str
    ) -> None:
        if self.process is None:
            if not self.client.is_healthy():
                raise NeverCameUp(f"no healthy server answers at {self.client.url}", self.log_path)
            return
        while not self.client.is_healthy():
            if (status := self.process.exit_status) is not None:
                raise NeverCameUp(f"the server exited with status {status} before it was ready", self.log_path)
            if self.process.age_s > timeout_s:
                raise NeverCameUp(f"the server was not ready after {timeout_s:g} s (start_timeout_s)", self.log_path)
            progress(f"starting, {self.process.age_s:.0f} s: {log_tail(self.process.log_path, 1, hide)[:120]}")
            time.sleep(0.5)

    def stop(self) -> None:
        if self.process is not None:
            self.process.stop()
        if self.rendezvous_file is not None:
            self.rendezvous_file.unlink(missing_ok=True)


def free_port() -> int:
    """Below those that Linux gives to connections, as SGLang's DP attention also binds some a little above it."""
    while True:
        port = secrets.choice(range(10_000, 32_000))
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return port


def _command(engine: str, model: str, profile_folder: Path) -> list[str]:
    if engine == "sglang":
        return [sys.executable, "-m", "sglang.launch_server", "--model-path", model, "--log-level-http", "warning"]
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(profile_folder),
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    quiet_and_profiled = "--disable-uvicorn-access-log", "--profiler-config", json.dumps(profiler)
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *quiet_and_profiled]


def can_meet_in_a_file(flags: dict[str, list[str]]) -> bool:
    """Not SGLang's ranks on several nodes, nor its whole replicas, which would all take one file for their own."""
    nodes, replicas = values_of(flags, "--nnodes"), values_of(flags, "--dp-size", "--data-parallel-size")
    one_group = replicas[-1:] in ([], ["1"]) or "--enable-dp-attention" in flags
    return one_group and nodes[-1:] in ([], ["1"])


def start_server(
    engine: str,
    model: str,
    flags: Sequence[str],
    environment: Mapping[str, str],
    log_path: Path,
    launcher: type[ProcessGroup] = ProcessGroup,
    profile_folder: Path | None = None,
) -> Server:
    """Returns at once. In a flag, `{model}` stands for the model."""
    port, profile_folder = free_port(), profile_folder or log_path.absolute().with_suffix(".profile")
    command = [*_command(engine, model, profile_folder), *(flag.replace("{model}", model) for flag in flags)]
    admin_key = secrets.token_hex() if engine == "sglang" else None  # which its profiler asks for
    command += ["--admin-api-key", admin_key] if admin_key else []
    command += ["--host", LOOPBACK, "--port", str(port)]  # last, so that they win
    environment, settings = {**environment, **_ENVIRONMENT}, read_flags(flags)
    inherited, rendezvous = {**os.environ, **environment}, None
    if engine == "sglang" and not inherited.get(RENDEZVOUS) and can_meet_in_a_file(settings):
        # torch's TCP store listens on every interface, whatever address it is given.
        rendezvous = Path(tempfile.gettempdir(), f"atom-rendezvous-{secrets.token_hex(16)}")
        environment[RENDEZVOUS] = f"file://{rendezvous}"
    api_keys = values_of(settings, "--api-key") or [inherited.get("VLLM_API_KEY", "") if engine == "vllm" else ""]
    client = CLIENTS[engine](f"http://{LOOPBACK}:{port}", admin_key, api_keys[-1])
    return Server(client, log_path, launcher(command, environment, log_path), profile_folder, rendezvous)


def with_atom(flags: Sequence[str]) -> list[str]:
    """Flags that choose a backend themselves, as for prefill alone, are left as they are."""
    chosen = any(flag.partition("=")[0].replace("_", "-") == "--attention-backend" for flag in flags)
    return [*flags] if chosen else ["--attention-backend", "atom", *flags]
