"""What became of a case."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from atom_backend.tools.accuracy.cases import Case


class Status(IntEnum):
    """Each value is the command's exit status; of several cases', the largest."""

    PASSED = 0
    FAILED = 1
    REFUSED = 2  # as for bad arguments and files
    NEVER_CAME_UP = 3
    ERROR = 4
    INTERRUPTED = 130

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None if it could not be made, which is no pass
    detail: str
    value: float | None = None  # the figure that is held against the threshold

    @property
    def label(self) -> Literal["passed", "failed", "skipped"]:
        return "skipped" if self.passed is None else "passed" if self.passed else "failed"


@dataclass
class Result:
    case: Case
    checks: list[Check] = field(default_factory=list)
    stopped: Status | None = None  # why the case did not run to its end
    reason: str = ""
    log_tail: str = ""
    seconds: float = 0

    @property
    def status(self) -> Status:
        return self.stopped or (Status.PASSED if all(check.passed for check in self.checks) else Status.FAILED)

    @property
    def value(self) -> float | None:
        """Parity's worst ratio, or lm-eval's score."""
        return max((check.value for check in self.checks if check.value is not None), default=None)
