"""The parameters of CUDA kernels: structs that are packed by field name, and that the build compares with the C++."""

import functools
import operator
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

Value = bytes | float


class Leaf(NamedTuple):
    """A field that is packed as one value."""

    c_type: str
    code: str  # of the `struct` module
    size: int
    alignment: int


POINTER = Leaf("a pointer", "Q", 8, 8)  # to anything
I64, U64 = Leaf("long long", "q", 8, 8), Leaf("unsigned long long", "Q", 8, 8)
INT, U32, FLOAT = Leaf("int", "i", 4, 4), Leaf("unsigned", "I", 4, 4), Leaf("float", "f", 4, 4)
TENSOR_MAP = Leaf("TensorMap", "128s", 128, 64)

# NVRTC has neither <type_traits> nor, before CUDA 13, any `offsetof` but its front end's `__INTADDR__`.
_TRAITS = """
template <class A, class B> constexpr bool is_same_type = false;
template <class A> constexpr bool is_same_type<A, A> = true;
template <class A> constexpr bool is_same_type<A&, A> = true;
template <class A> constexpr bool is_pointer_type = false;
template <class A> constexpr bool is_pointer_type<A*> = true;
"""


class Struct:
    """A C++ struct's fields, in order; a list is an array. Leaves are named as in C++: `sources[0].cache`."""

    def __init__(
        self, name: str, base: "Struct | None" = None, /, **fields: "Leaf | Struct | list[Leaf | Struct]"
    ) -> None:
        self.name = name
        self.leaves: dict[str, tuple[int, Leaf]] = dict(base.leaves) if base else {}  # with their offsets
        self.size: int = base.size if base else 0
        self.alignment: int = base.alignment if base else 1
        self._member_counts: dict[str, int] = {**(base._member_counts if base else {}), name: len(fields) + bool(base)}
        for field, kind in fields.items():
            if isinstance(kind, list):
                for index, element in enumerate(kind):
                    self._add(f"{field}[{index}]", element)
            else:
                self._add(field, kind)
        self.size += -self.size % self.alignment

    def _add(self, path: str, kind: "Leaf | Struct") -> None:
        start = self.size + -self.size % kind.alignment
        if isinstance(kind, Leaf):
            self.leaves[path] = start, kind
        else:
            self.leaves |= {f"{path}.{inner}": (start + offset, leaf) for inner, (offset, leaf) in kind.leaves.items()}
            self._member_counts |= kind._member_counts
        self.size, self.alignment = start + kind.size, max(self.alignment, kind.alignment)

    def assertions(self, kernel: str) -> str:
        """C++ that compiles only if `kernel` takes this struct, with these fields at these offsets and no others."""
        claims = {
            f"{kernel} must take one {self.name}": f"is_same_type<decltype({kernel}), void({self.name})>",
            f"{self.name} must have {self.size} bytes": f"sizeof({self.name}) == {self.size}",
        }
        for path, (offset, leaf) in self.leaves.items():
            field = f"(({self.name}*)0)->{path}"
            has_type = f"is_same_type<decltype({field}), {leaf.c_type}>"
            if leaf is POINTER:
                has_type = f"is_pointer_type<decltype({field})>"
            claim = f"{self.name}::{path} must be {leaf.c_type} at byte {offset}"
            claims[claim] = f"{has_type} && __INTADDR__(&{field}) == {offset}"
        lines = [f'#line 1 "the Python declaration of {self.name}"', _TRAITS]
        for index, (name, count) in enumerate(self._member_counts.items()):  # one more might hide in padding
            lines.append(f"template <class T, class = void> constexpr bool has_more_{index} = false;")
            too_many = ", ".join(["{}"] * (count + 1))
            lines.append(
                f"template <class T> constexpr bool has_more_{index}<T, decltype(void(T{{{too_many}}}))> = true;"
            )
            claims[f"{name} must have only {count} members"] = f"!has_more_{index}<{name}>"
        return "\n".join([*lines, *(f'static_assert({test}, "{claim}");' for claim, test in claims.items()), ""])


class Packer:
    """Packs a struct in two steps: most fields once for a shape, and the `varying` ones for each launch."""

    def __init__(self, declared: Struct, *varying: str) -> None:
        self._name, self._fixed_names = declared.name, [path for path in declared.leaves if path not in varying]
        if len(self._fixed_names) + len(varying) != len(declared.leaves):
            raise ValueError(f"{varying} are not distinct fields of {declared.name}")
        # A launch packs its own values between runs of ready bytes.
        fixed_codes, run_codes, launch_codes, order, end, run_start, runs = "", "", "", [], 0, 0, 0
        for path, (offset, leaf) in [*declared.leaves.items(), ("", (declared.size, Leaf("", "", 0, 1)))]:
            if path in self._fixed_names:
                fixed_codes, end = f"{fixed_codes}{offset - end}x{leaf.code}", offset + leaf.size
                continue
            if offset > run_start:
                run_codes, launch_codes = f"{run_codes}{offset - run_start}s", f"{launch_codes}{offset - run_start}s"
                order.append(len(varying) + runs)
                runs += 1
            if path:
                run_codes, launch_codes = f"{run_codes}{leaf.size}x", launch_codes + leaf.code
                order.append(varying.index(path))
            run_start = offset + leaf.size
        self._pack_fixed = struct.Struct(f"{fixed_codes}{declared.size - end}x").pack
        self._fixed_in_order = operator.itemgetter(*self._fixed_names)
        self._runs_of, self._pack = struct.Struct(run_codes).unpack, struct.Struct(launch_codes).pack
        self._in_order = operator.itemgetter(*order)

    def bind(self, fixed: Mapping[str, Value]) -> Callable[[tuple[Value, ...]], bytes]:
        """Takes every field but the varying ones. The result takes those, in the order in which they were named."""
        if len(fixed) != len(self._fixed_names):
            raise ValueError(f"{self._name} got too few or too many fields: {set(fixed) ^ set(self._fixed_names)}")
        runs, pack, in_order = self._runs_of(self._pack_fixed(*self._fixed_in_order(fixed))), self._pack, self._in_order
        return lambda varying: pack(*in_order(varying + runs))


DIVISOR = Struct("Divisor", value=INT, multiplier=U32, shift=U32)  # in kernels/ptx.cuh


@functools.lru_cache(maxsize=1024)
def divisor_fields(path: str, value: int) -> Mapping[str, int]:
    shift = 31 + (value - 1).bit_length()
    return {f"{path}.value": value, f"{path}.multiplier": -(-(1 << shift) // value), f"{path}.shift": shift}
