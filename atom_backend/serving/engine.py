"""Checks the places where a plugin relies on its engine's internals, before it uses them."""

import inspect
import logging
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger("atom_backend")


class SeamError(RuntimeError):
    pass


@dataclass(frozen=True)
class Engine:
    name: str
    version: Callable[[], str]
    tested_releases: tuple[str, ...]

    @property
    def is_tested(self) -> bool:
        """Whether the installed release is a tested one, or a patch release or local build of one."""
        return any(f"{self.version()}.".replace("+", ".").startswith(f"{known}.") for known in self.tested_releases)

    def error(self, seam: str, problem: str) -> SeamError:
        return SeamError(
            f"atom cannot run on {self.name} {self.version()}: {seam} {problem}. Install {self.name} "
            f"{' or '.join(self.tested_releases)} or a newer atom-backend, or drop --attention-backend atom."
        )

    def find(self, seam: str) -> Any:
        """The object at `module:name`."""
        try:
            return pkgutil.resolve_name(seam)
        except (ImportError, AttributeError) as error:
            raise self.error(seam, f"is missing ({error})") from error

    def require(self, seam: str, parameters: Sequence[str], *, exactly: bool = False) -> Any:
        """The callable at `module:name`, which must take these parameters."""
        target = self.find(seam)
        found = list(inspect.signature(target).parameters)
        if found != list(parameters) if exactly else not set(parameters) <= set(found):
            raise self.error(seam, f"takes ({', '.join(found)}), where atom expects ({', '.join(parameters)})")
        return target

    def require_all(self, replaced: Mapping[str, str], used: Mapping[str, str]) -> None:
        """Both map a seam to its parameters. One that we replace must have no others: they may change its meaning."""
        for seam, parameters in replaced.items():
            self.require(seam, parameters.split(), exactly=True)
        for seam, parameters in used.items():
            self.require(seam, parameters.split())

    def check(self, replaced: Mapping[str, str], used: Mapping[str, str]) -> None:
        """`require_all`, and a warning on an untested release."""
        self.require_all(replaced, used)
        if not self.is_tested:
            logger.warning(
                "atom is tested with %s %s, not %s; the interfaces that it uses look unchanged, so it carries on",
                self.name,
                " and ".join(self.tested_releases),
                self.version(),
            )
