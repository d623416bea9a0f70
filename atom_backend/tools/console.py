"""Where the commands print."""

import io
import os
import sys

from rich.console import Console


class _StandardOutput(io.TextIOBase):
    """When its reader has left, as `head` does, or its disk is full, the command goes on to its files and status."""

    def write(self, text: str) -> int:
        try:
            print(text, end="", flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit
        return len(text)

    def isatty(self) -> bool:
        return sys.stdout is not None and sys.stdout.isatty()


def open_console() -> Console:
    """Rows stay whole in a log file, which has no width."""
    console = Console(file=_StandardOutput(), markup=False, highlight=False, emoji=False)  # type: ignore[arg-type]
    if not console.is_terminal:
        console.width = 200
    return console
