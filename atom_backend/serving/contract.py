"""Checks, at start-up, that the engine still has and uses every name that a plugin takes over.

A name that the engine has dropped fails silently: the engine's own code runs, while the log says atom. So nothing is
listed by hand. Overrides and assignments to `self` are read from the plugin's source, and every other change to the
engine goes through `Contract.patch`, `replace` or `assign`.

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
from pathlib import Path
from typing import Any

from atom_backend.serving.engine import Engine

_DECLARATIONS = {"OWN_NAMES", "READ_BY"}
_SELVES = {"self", "cls"}


@dataclass(frozen=True)
class Contract:
    engine: Engine
    engine_package: str
    plugin_package: str

    def check_subclasses(self, family: str | None = None) -> None:
        """Every subclass of an engine class in the plugin's imported modules; of those in `models`, only that one."""
        models = f"{self.plugin_package}.models."
        for name, module in list(sys.modules.items()):
            if _is_in(self.plugin_package, name) and (not name.startswith(models) or name == f"{models}{family}"):
                for _, ours in inspect.getmembers(module, inspect.isclass):
                    if ours.__module__ == name and self._engine_classes(ours):
                        self._check_subclass(ours)

    def assign(self, instance: Any, name: str, value: Any, *, read_by: str | None = None) -> None:
        """Set an attribute of an engine's object. Its classes must define it, and they or that module read it."""
        self._require_attribute(type(instance), name, may_be_read_elsewhere=read_by is not None)
        if read_by:
            self.require_read(name, by=read_by)
        if inspect.isroutine(value) and inspect.isroutine(stock := getattr(instance, name, None)):
            self._require_parameters(f"{type(instance).__name__}.{name}", stock, value)
        setattr(instance, name, value)

    def patch(self, target: str, wrap: Callable[[Any], Any], *, read_by: str) -> None:
        """Replace the function at `module:name` with `wrap(function)`, which takes on its name and attributes."""
        stock = self.engine.find(target)
        replacement = wrap(stock)
        self.replace(target, replacement, read_by=read_by)
        functools.update_wrapper(replacement, stock, assigned=(*functools.WRAPPER_ASSIGNMENTS, "cache_clear"))

    def replace(self, target: str, replacement: Any, *, read_by: str) -> None:
        """Replace the function at `module:name`. `read_by` must look it up at each call."""
        stock, (module, _, path) = self.engine.find(target), target.partition(":")
        owner, _, name = path.rpartition(".")
        self._require_parameters(target, stock, replacement)
        self.require_read(name, by=read_by)
        if read_by != module and getattr(sys.modules.get(read_by), name, None) is stock:
            raise self.engine.error(target, f"was copied by {read_by} when it was imported")
        setattr(self.engine.find(f"{module}:{owner}"), name, replacement)

    def load_family(self, module: str) -> Any:
        """The plugin's module for a sparse family, checked. It lists in `USED` what it calls or reads of the engine's.

        It may list in `REPLACED` the functions that one of its own stands in for, where no override shows that,
        and name in `BUILDS_ON` the module whose classes it uses.
        """
        family = self.engine.find(f"{self.plugin_package}.models.{module}:")
        if hasattr(family, "BUILDS_ON"):
            self.load_family(family.BUILDS_ON)
        self.engine.require_all(getattr(family, "REPLACED", {}), family.USED)
        self.check_subclasses(module)
        return family

    def require_read(self, name: str, *, by: str) -> None:
        if name not in _names_read(self._file_of(by)):
            raise self.engine.error(by, f"does not use {name}")

    def _file_of(self, module: str) -> str:
        """Without importing the module: an entry point may run in the middle of the engine's own imports."""
        if module in sys.modules:
            return inspect.getfile(sys.modules[module])
        package, *parts = module.split(".")
        stem = Path(inspect.getfile(self.engine.find(package))).parent.joinpath(*parts)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return str(file)
        raise self.engine.error(module, "is missing")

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
    return _class_bodies(inspect.getfile(cls))[cls.__name__]


@functools.cache
def _class_bodies(file: str) -> dict[str, _ClassBody]:
    source = Path(file).read_bytes()
    return {node.name: _read_class(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)}


def _read_class(cls: ast.ClassDef) -> _ClassBody:
    uses = [n for n in ast.walk(cls) if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) in _SELVES]
    assigned = {use.attr for use in uses if isinstance(use.ctx, ast.Store)}
    methods = {node.name for node in cls.body if isinstance(node, ast.FunctionDef) and not node.name.endswith("__")}
    statements = [node for node in cls.body if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    names = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)]
    constants = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    read = {use.attr for use in uses if isinstance(use.ctx, ast.Load)}
    return _ClassBody(methods, assigned, methods | assigned | constants, read)


@functools.cache
def _names_read(file: str) -> set[str]:
    """Variables, attributes, and strings such as `getattr` takes."""
    names = set()
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        match node:
            case (
                ast.Name(id=name, ctx=ast.Load())
                | ast.Attribute(attr=name, ctx=ast.Load())
                | ast.Constant(value=str(name))
            ):
                names.add(name)
    return names
