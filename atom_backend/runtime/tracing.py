"""Keeps `torch.compile` out of our host code, which reads addresses, fills caches and builds kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Under `torch.compile`, a call of `function` breaks the graph and runs eagerly, with all that it calls.

    `torch.compiler.disable` does that with a wrapper, which every eager call pays for, and imports Dynamo. Marks on
    the function do neither, but are private to torch. A branch on `is_compiling()` would not hold: once Dynamo gives
    up on a frame, as at its limit of recompiles, the branch is not taken and the frame's callees are traced.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # it, and its callees
    except (AttributeError, TypeError):
        return cast(_Function, torch.compiler.disable(function))
    vars(function)["_torchdynamo_disable"] = True  # or a traced caller would inline it
    return function
