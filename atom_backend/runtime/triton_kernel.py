"""Builds and launches Triton kernels, with variants chosen by their annotations rather than by argument values.

Triton's own launcher compiles anew whenever an integer becomes 1 or a multiple of 16, or a pointer changes its
alignment. This one keys a kernel only by dtypes, constants and one layout flag; see `params`.
"""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from atom_backend.runtime import builds
from atom_backend.runtime.devices import Processor, only_building, processor_of
from atom_backend.runtime.triton_cache import build_in_cache

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

_VECTOR_BYTES = 16
_OPTIONS = ("num_warps", "num_stages", "launch_pdl")
_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
}


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """`triton.jit` for a function that kernels call."""
    return typing.cast(Callable[..., Any], triton.jit(function))


class TritonKernel:
    """Decorates a kernel. Launch it as `kernel(grid, *run_time_arguments, **constants_and_options)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._name = function.__name__
        self._jit = triton.jit(function)
        parameters = inspect.signature(function).parameters.values()
        self._constant_names = [each.name for each in parameters if each.annotation is tl.constexpr]
        self._kinds = {each.name: each.annotation for each in parameters if each.annotation is not tl.constexpr}
        if [*self._kinds, *self._constant_names] != [each.name for each in parameters]:
            raise TypeError(f"{self._name} must list its tl.constexpr parameters last")
        kinds = list(self._kinds.values())
        self._tensors = [place for place, kind in enumerate(kinds) if kind in ("rows", "pointer")]
        self._layout = [(place, kind) for place, kind in enumerate(kinds) if kind.startswith(("row", "unit"))]
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        device = args[self._tensors[0]].device
        aligned = self._is_aligned(args)
        key = (device, only_building() and processor_of(device), aligned, *constants.items())
        key += tuple([args[place].dtype for place in self._tensors])
        if key not in self._variants:
            self._variants[key] = self._build(device, aligned, args, constants)
        if only_building() or 0 in grid:
            return
        if INTERPRETED.value:
            args = tuple(int(value) if isinstance(value, bool) else value for value in args)  # flags are int32
            self._jit[grid](*args, **{name: constants[name] for name in self._constant_names})
            return
        values = [constants[name] for name in self._constant_names]
        with torch.cuda.device(device.index):
            self._variants[key][(*grid, 1, 1)[:3]](*args, *values)

    def _is_aligned(self, args: tuple[Any, ...]) -> bool:
        element_bytes, bits = 0, 0
        for place, kind in self._layout:
            if kind == "rows":
                element_bytes = args[place].element_size()
                bits |= args[place].data_ptr()
            elif kind == "row stride":
                bits |= args[place] * element_bytes
            elif args[place] != 1:
                return False
        return bits % _VECTOR_BYTES == 0

    def _build(self, device: torch.device, aligned: bool, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        dtypes = "/".join(_ELEMENT_TYPES[args[place].dtype] for place in self._tensors)
        settings = " ".join(f"{name}={value}" for name, value in constants.items())
        variant = f"{dtypes} {'aligned' if aligned else 'general'} {settings}"
        if INTERPRETED.value:
            builds.record(builds.Build(self._name, variant))
            return None
        processor = processor_of(device)
        if processor.backend == "interpreter":
            raise ValueError("CPU tensors run in Triton's interpreter: set TRITON_INTERPRET=1 before starting Python")

        def compile_and_load() -> Any:
            kernel = self._compile(processor, aligned, args, constants)
            if not only_building():
                with torch.cuda.device(device.index):
                    kernel[(1, 1, 1)]  # loads the binary, so that a warm-up with an empty grid leaves nothing to do
            return kernel

        kernel = build_in_cache(compile_and_load)
        builds.record(builds.Build(self._name, variant, kernel.kernel, kernel.metadata.shared))
        return kernel

    def _compile(self, processor: Processor, aligned: bool, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        fixed = {name: constants[name] for name in self._constant_names}
        signature, multiples, element_bytes = {}, {}, 0
        for place, ((name, kind), value) in enumerate(zip(self._kinds.items(), args, strict=True)):
            if kind in ("rows", "pointer"):
                signature[name] = "*" + _ELEMENT_TYPES[value.dtype]
            else:
                signature[name] = "i64" if kind.endswith("stride") else kind
            if aligned and kind == "rows":
                element_bytes, multiples[place] = value.element_size(), _VECTOR_BYTES
            elif aligned and kind == "row stride":
                multiples[place] = _VECTOR_BYTES // element_bytes
            elif aligned and kind == "unit stride":
                fixed[name] = 1
        signature |= dict.fromkeys(fixed, "constexpr")
        hints = {(place,): [["tt.divisibility", multiple]] for place, multiple in multiples.items()}
        return triton.compile(
            ASTSource(self._jit, signature, fixed, hints),
            target=GPUTarget(processor.backend, processor.arch, processor.warp_size),
            options={name: constants[name] for name in _OPTIONS if name in constants},
        )
