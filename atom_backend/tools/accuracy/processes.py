"""A child process that is always stopped together with everything that it started."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

# CI runners kill a cancelled job ten seconds after they interrupt it, and a case may have two servers to stop.
_GRACE_S = 3
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def _handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    outer = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, previous in outer.items():
            signal.signal(number, previous)


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C does, so that clean-up runs."""
    with _handling_stop_signals(signal.default_int_handler):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C until the block is done."""
    held: list[int] = []
    with _handling_stop_signals(lambda number, _: held.append(number)):
        yield
    if held:
        signal.raise_signal(held[0])


class ProcessGroup:
    """Runs `command`, without a shell, in a session of its own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log_path: Path) -> None:
        self.log_path, self._started, self._stopped = log_path, time.monotonic(), False
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("wb") as log:
            self._leader = self._spawn(command, {**os.environ, "PYTHONUNBUFFERED": "1", **environment}, log)

    def _spawn(self, command: Sequence[str], environment: Mapping[str, str], log: Any) -> Any:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def exit_status(self) -> int | None:
        status: int | None = self._leader.poll()
        return status

    def stop(self) -> None:
        if self._stopped:
            return
        with uninterrupted():
            members = self._members()
            for number, patience_s in (signal.SIGTERM, _GRACE_S), (signal.SIGKILL, 30):
                with suppress(ProcessLookupError):
                    os.killpg(self._leader.pid, number)
                for member in members:
                    with suppress(psutil.Error):
                        member.send_signal(number)
                deadline = time.monotonic() + patience_s
                while any(map(_is_alive, members)) and time.monotonic() < deadline:
                    time.sleep(0.05)
            self._leader.poll()  # reaps it
            self._stopped = True

    def _members(self) -> set[psutil.Process]:
        """The session, orphans included, and those of its descendants that have left it."""
        members = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self._leader.pid:
                    members |= {process, *process.children(recursive=True)}
        return members


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def read_log(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def log_tail(path: Path, lines: int = 60, hide: Callable[[str], str] = str) -> str:
    """Lines are cut only after `hide` has seen them whole."""
    with path.open("rb") as log:
        if log.seek(max(0, path.stat().st_size - 256_000)):
            log.readline()
        text = log.read().decode(errors="replace")
    return "\n".join(hide(line)[:400] for line in [line for line in text.splitlines() if line.strip()][-lines:])
