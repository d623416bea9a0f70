"""Annotations for the parameters of Triton kernels. They alone decide what a kernel is specialised on.

A kernel has two layouts. The aligned one assumes that every `Rows` pointer and `RowStride` is a multiple of 16 bytes
and that every `UnitStride` is 1. The general one assumes nothing. Strides describe the `Rows` parameter before them.
Write these as `params.Rows`: Triton lets a kernel name a module, but no other global.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    Rows: TypeAlias = Any
    RowStride: TypeAlias = Any
    UnitStride: TypeAlias = Any
    Pointer: TypeAlias = Any
    Int: TypeAlias = Any
    Long: TypeAlias = Any
    Float: TypeAlias = Any
else:  # Triton hashes whatever a kernel names, and refuses classes and type aliases
    Rows = "rows"  # a tensor that is read or written in vectors
    RowStride = "row stride"  # int64
    UnitStride = "unit stride"  # int64, the last dimension's
    Pointer = "pointer"  # a tensor at any alignment
    Int = "i32"  # also for flags
    Long = "i64"
    Float = "fp32"
