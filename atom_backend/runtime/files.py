"""Writes files that other processes may be reading."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whenever this stops. The umask decides who may read it."""
    with TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
