"""What the sweep measures, and the file that keeps each finished point."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, PositiveFloat, ValidationError

from atom_backend.ops.decode.tuning.table import SplitPolicy


class Model(NamedTuple):
    cache: str  # "bf16" or "fp8"
    heads: int

    def __str__(self) -> str:
        return f"{self.cache} h{self.heads}"

    def case(self, batch: str) -> str:
        """As `bench decode` names it."""
        return f"{self} q1 {batch}"


@dataclass(frozen=True)
class Trial:
    """One way of running the policy."""

    tile_rows: int
    policy: SplitPolicy

    def __str__(self) -> str:
        return " ".join(map(str, (self.tile_rows, *self.policy.model_dump().values())))


class Outcome(NamedTuple):
    time_us: PositiveFloat
    splits: float  # of the average request


class Point(BaseModel):
    case: str
    tile_rows: int  # of the forced counts
    forced_us: dict[int, PositiveFloat]  # by split count
    trials: dict[str, Outcome]

    def covers(self, trials: Sequence[Trial]) -> bool:
        is_same_tile = self.tile_rows == trials[0].tile_rows
        return is_same_tile and bool(self.forced_us) and all(str(trial) in self.trials for trial in trials)

    @property
    def best_splits(self) -> int:
        return min(self.forced_us, key=self.forced_us.__getitem__)

    def outcome(self, trial: Trial) -> Outcome:
        return self.trials[str(trial)]

    def loss(self, trial: Trial) -> float:
        """Against the best forced count. It is negative where the policy beats them all."""
        return self.outcome(trial).time_us / self.forced_us[self.best_splits] - 1


class Journal:
    """A line that says where the points were measured, then a line for each. Points from elsewhere are dropped."""

    def __init__(self, path: Path, stamp: Mapping[str, object], fresh: bool) -> None:
        self.path, self.points = path, dict[str, Point]()
        heading = json.dumps(stamp).encode()
        lines = [] if fresh or not path.exists() else path.read_bytes().splitlines()
        if lines[:1] != [heading]:
            path.write_bytes(heading + b"\n")
            return
        for line in lines[1:]:
            try:
                point = Point.model_validate_json(line)
            except ValidationError:  # cut short by a stop; it is measured again
                continue
            self.points[point.case] = point
        if not path.read_bytes().endswith(b"\n"):
            self._append("")

    def _append(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
            file.flush()
            os.fsync(file.fileno())

    def add(self, point: Point) -> None:
        self.points[point.case] = point
        self._append(point.model_dump_json())
