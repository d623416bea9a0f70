"""The measured constants of the split policy, read from `configs/tuning/`."""

import functools
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from atom_backend._runtime.devices import Processor

_TABLES = Path(__file__).parent.parent / "configs" / "tuning"


class SplitPolicy(BaseModel):
    """Sizes are in tiles of 64 keys. `schedule` explains the two ways of sharing work that these choose between."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    least_tiles: int = Field(ge=1, description="A worker is left idle rather than given fewer.")
    slack: float = Field(ge=0, description="How far above an even share an aligned schedule may load a worker.")
    start_cost: int = Field(ge=0, description="What starting on a unit costs a worker.")
    margin: int = Field(ge=1, description="A streamed cut nearer than this to a unit's edge moves to the edge.")


class TuningTable(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1]
    gpu: str
    sm_count: int
    triton: str
    decode: dict[int, SplitPolicy] = Field(description="By the number of query rows in a tile.")


@functools.cache
def shipped_tables() -> tuple[TuningTable, ...]:
    return tuple(TuningTable.model_validate_json(path.read_text()) for path in sorted(_TABLES.glob("*.json")))


def split_policy(processor: Processor, tile_rows: int) -> SplitPolicy:
    """The GPU's own constants or, for an unknown GPU, those of the one nearest in SM count."""
    tables = shipped_tables()
    nearest = min(tables, key=lambda table: (table.gpu != processor.name, abs(table.sm_count - processor.sm_count)))
    return nearest.decode[tile_rows]
