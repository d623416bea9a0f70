"""Checks, at start-up, that the engine still has and uses every name that a plugin takes over.

A name that the engine has dropped fails silently: the engine's own code runs, while the log says atom. So nothing is
listed by hand. Overrides and assignments to `self` are read from the plugin's source, and every other change to the
engine goes through `Contract.patch` or `Contract.assign`.

Each name that a subclass of an engine class defines or assigns must be the engine's, unless the subclass declares it:

    OWN_NAMES = ("_heads",)  # which the engine must not have
    READ_BY = {"max_context_len": "engine.module"}  # which that module looks for, outside the base classes
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from atom_backend.serving.engine import Engine

_DECLARATIONS = {"OWN_NAMES", "READ_BY"}


@dataclass(frozen=True)
class Contract:
    engine: Engine
    engine_package: str
    plugin_package: str

    def check_subclasses(self) -> None:
        """Every subclass of an engine class, in the plugin's modules that have been imported."""
        for name, module in list(sys.modules.items()):
            if _is_in(self.plugin_package, name):
                for _, ours in inspect.getmembers(module, inspect.isclass):
                    if ours.__module__ == name and self._engine_classes(ours):
                        self._check_subclass(ours)

    def assign(self, instance: Any, name: str, value: Any, *, read_by: str | None = None) -> None:
        """Set an attribute of an engine's object. Its classes must define it, and they or that module read it."""
        self._require_attribute(type(instance), name, may_be_read_elsewhere=read_by is not None)
        if read_by:
            self.require_read(name, by=read_by)
        setattr(instance, name, value)

    def patch(self, target: str, wrap: Callable[[Any], Any], *, read_by: str) -> None:
        """Replace the function at `module:name` with `wrap(function)`. `read_by` must look it up at each call."""
        stock, (module, _, path) = self.engine.find(target), target.partition(":")
        owner, _, name = path.rpartition(".")
        replacement = wrap(stock)
        self._require_parameters(target, stock, replacement)
        self.require_read(name, by=read_by)
        if read_by != module and vars(self.engine.find(read_by)).get(name) is stock:
            raise self.engine.error(target, f"was copied by {read_by} when it was imported")
        setattr(self.engine.find(f"{module}:{owner}"), name, functools.wraps(stock)(replacement))

    def require_read(self, name: str, *, by: str) -> None:
        if name not in _names_read(inspect.getsource(self.engine.find(by))):
            raise self.engine.error(by, f"does not use {name}")

    def _engine_classes(self, cls: type) -> list[type]:
        return [base for base in cls.__mro__ if _is_in(self.engine_package, base.__module__)]

    def _check_subclass(self, ours: type) -> None:
        own = {name for cls in ours.__mro__ for name in vars(cls).get("OWN_NAMES", ())}
        readers = {name: by for cls in ours.__mro__ for name, by in vars(cls).get("READ_BY", {}).items()}
        base, body = self._engine_classes(ours)[0], _body_of(ours)
        for name in sorted(body.defined - _DECLARATIONS):
            label = f"{base.__name__}.{name}"
            if name in own:
                if self._defines(base, name):
                    raise self.engine.error(label, "is new, and atom has another use for that name")
            elif name in readers:
                self.require_read(name, by=readers[name])
            else:
                self._require_attribute(base, name, may_be_read_elsewhere=name not in body.assigned and name[0] != "_")
            if name in body.methods and inspect.isroutine(stock := getattr(base, name, None)):
                self._require_parameters(label, stock, getattr(ours, name, stock))

    def _defines(self, cls: type, name: str) -> bool:
        return hasattr(cls, name) or any(name in _body_of(base).defined for base in self._engine_classes(cls))

    def _require_attribute(self, cls: type, name: str, *, may_be_read_elsewhere: bool = False) -> None:
        label = f"{cls.__name__}.{name}"
        if not self._defines(cls, name):
            raise self.engine.error(label, "is missing")
        if not may_be_read_elsewhere and not any(name in _body_of(base).read for base in self._engine_classes(cls)):
            raise self.engine.error(label, "is never read")

    def _require_parameters(self, label: str, stock: Any, ours: Any) -> None:
        """A new parameter may change a call's meaning. Only a function with `*args` passes on what it does not name."""
        found, taken = list(inspect.signature(stock).parameters), inspect.signature(ours).parameters
        named = {name for name, parameter in taken.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD}
        passes_on = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in taken.values())
        if not (named <= set(found) if passes_on else found == list(taken)):
            raise self.engine.error(label, f"takes ({', '.join(found)}), where atom expects ({', '.join(taken)})")


def _is_in(package: str, module: str) -> bool:
    return module.partition(".")[0] == package


@dataclass(frozen=True)
class _ClassBody:
    methods: set[str]
    assigned: set[str]  # on `self`
    defined: set[str]  # either way, or as a class attribute; special methods aside
    read: set[str]  # from `self`


def _body_of(cls: type) -> _ClassBody:
    """From the source, which also shows the attributes that only some GPUs or flags get."""
    return _class_bodies(inspect.getsource(sys.modules[cls.__module__]))[cls.__name__]


@functools.cache
def _class_bodies(source: str) -> dict[str, _ClassBody]:
    return {node.name: _read_class(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)}


def _read_class(cls: ast.ClassDef) -> _ClassBody:
    uses = [n for n in ast.walk(cls) if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == "self"]
    assigned = {use.attr for use in uses if isinstance(use.ctx, ast.Store)}
    methods = {node.name for node in cls.body if isinstance(node, ast.FunctionDef) and not node.name.endswith("__")}
    statements = [node for node in cls.body if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    names = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)]
    constants = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    read = {use.attr for use in uses if isinstance(use.ctx, ast.Load)}
    return _ClassBody(methods, assigned, methods | assigned | constants, read)


@functools.cache
def _names_read(source: str) -> set[str]:
    """Variables, attributes, and strings such as `getattr` takes."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Name(id=name, ctx=ast.Load())
                | ast.Attribute(attr=name, ctx=ast.Load())
                | ast.Constant(value=str(name))
            ):
                names.add(name)
    return names
