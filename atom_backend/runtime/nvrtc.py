"""Compiles this package's CUDA C++ with NVRTC, which comes with torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from atom_backend.runtime.caches import cached_cubin

_PACKAGE = Path(__file__).parent.parent
_OPTIONS = (b"-arch=sm_90a", b"--std=c++17")
_INCLUDE = re.compile(r'#include "(.+)"')
_NAMESPACE, _NAMESPACE_END = re.compile(r"namespace (\w+) \{$"), re.compile(r"\}  // namespace \w+$")
_BRANCH_END = re.compile(r"\s*#\s*(else|elif|endif)\b")


def define(macros: Mapping[str, int]) -> str:
    return "".join(f"#undef {macro}\n#define {macro} {int(value)}\n" for macro, value in macros.items())


def read_source(path: str, included: set[str], namespaces: Mapping[str, Mapping[str, int]] | None = None) -> str:
    """The text of a file of this package with its includes pasted in, so that the disk cache's key covers them.

    `#line` directives make the compiler's messages name the files and lines that the text came from. A file is pasted
    once, and once more in each namespace that includes it. `namespaces` gives macros that change as one opens, so
    that a kernel can hold several variants of the same headers.
    """
    if path in included:
        return ""
    included.add(path)
    name = f'"{_PACKAGE.name}/{path}"'
    lines = [f"#line 1 {name}"]
    in_scope = included
    for number, line in enumerate((_PACKAGE / path).read_text(encoding="utf-8").splitlines(), 1):
        include, namespace = _INCLUDE.match(line), _NAMESPACE.match(line)
        lines.append(read_source(include[1], in_scope) if include else line)
        if namespace:
            in_scope = set(included)
            lines.append(define((namespaces or {}).get(namespace[1], {})))
        elif _NAMESPACE_END.match(line):
            in_scope = included
        if include or namespace or _BRANCH_END.match(line):  # a branch that is not taken skips its directives too
            lines.append(f"#line {number + 1} {name}")
    return "\n".join(lines) + "\n"


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _log(program: Any) -> str:
    log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, log))
    return log.rstrip(b"\0").decode(errors="replace")


def _compile(source: str, name: str) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC cannot build {name} ({status.name}):\n{_log(program)}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: str, name: str) -> bytes:
    _, major, minor = nvrtc.nvrtcVersion()
    return cached_cubin(name, f"NVRTC {major}.{minor} {_OPTIONS}\n{source}", lambda: _compile(source, name))
