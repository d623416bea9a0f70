"""Checks the places where a plugin relies on its engine's internals, before it uses them."""

import inspect
import logging
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger("atom_backend")


class ContractError(RuntimeError):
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

    def error(self, symbol: str, problem: str) -> ContractError:
        return ContractError(
            f"atom cannot run on {self.name} {self.version()}: {symbol} {problem}. Install {self.name} "
            f"{' or '.join(self.tested_releases)} or a newer atom-backend, or drop --attention-backend atom."
        )

    def find(self, symbol: str) -> Any:
        """The object at `module:name`."""
        try:
            return pkgutil.resolve_name(symbol)
        except (ImportError, AttributeError) as error:
            raise self.error(symbol, f"is missing ({error})") from error

    def require(self, symbol: str, parameters: Sequence[str], *, exactly: bool = False) -> Any:
        """The callable at `module:name`, which must take these parameters."""
        target = self.find(symbol)
        found = list(inspect.signature(target).parameters)
        if found != list(parameters) if exactly else not set(parameters) <= set(found):
            raise self.error(symbol, f"takes ({', '.join(found)}), where atom expects ({', '.join(parameters)})")
        return target

    def require_all(self, replaced: Mapping[str, str], used: Mapping[str, str]) -> None:
        """Both map a symbol to its parameters. One that we replace must have no others: they may change its meaning."""
        for symbol, parameters in replaced.items():
            self.require(symbol, parameters.split(), exactly=True)
        for symbol, parameters in used.items():
            self.require(symbol, parameters.split())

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
