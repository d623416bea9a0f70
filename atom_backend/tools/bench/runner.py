"""Chooses the cases of a run, and runs them."""

from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from atom_backend.runtime.devices import processor_of
from atom_backend.runtime.triton_kernel import INTERPRETED
from atom_backend.tools.bench import decode, indexer, merge, prefill, sharded, sparse, topk, training, v4_layers
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.measure import DeviceLost, Row, measure
from atom_backend.tools.bench.op import OURS
from atom_backend.tools.bench.random_cases import DRAWS, random_cases
from atom_backend.tools.bench.report import JsonLines, OpTable, print_summary
from atom_backend.tools.bench.versions import ENGINES, LIBRARIES, installed_versions

OPS = {
    op.name: op
    for op in (
        decode.DECODE,
        decode.PAGE1,
        decode.FP8_QUERIES,
        decode.GEOMETRY,
        decode.INVARIANT,
        decode.RAGGED,
        decode.SHARED_PREFIX,
        decode.FORESTS,
        decode.EXTEND,
        prefill.PREFILL,
        prefill.PREFILL_PARTS,
        merge.MERGE,
        topk.TOPK,
        indexer.INDEXER,
        sparse.SPARSE_DECODE,
        sparse.SPARSE_PREFILL,
        sharded.SHARDED_PREFILL,
        training.TRAINING,
        v4_layers.V4_LAYERS,
    )
}


class CannotRun(Exception):
    """The arguments or the machine allow no run. The message is for the user."""


def select(
    op_names: Sequence[str], own_cases: Sequence[str], name_filter: str, seed: int | None = None
) -> dict[str, list[str]]:
    """The names of the cases to run, by operation. A seed draws them at random."""
    for op_name in op_names:
        if op_name not in OPS:
            raise CannotRun(f"there is no operation {op_name!r}; choose from {', '.join(OPS)}")
    if own_cases and len(op_names) != 1:
        raise CannotRun('--case needs exactly one operation, as in: bench decode --case "bf16 h16 q1 8x2k"')
    if seed is not None and (own_cases or not DRAWS.keys() >= set(op_names)):
        raise CannotRun(f"--random takes no --case, and only these operations: {', '.join(DRAWS)}")
    drawn = {} if seed is None else random_cases(op_names or list(DRAWS), seed)
    selection = {}
    for op in (OPS[op_name] for op_name in drawn or op_names or OPS):
        names = [" ".join(name.split()) for name in own_cases or drawn.get(op.name, op.standard_cases)]
        for name in names:
            try:
                op.parse(name)
            except ValueError as error:
                raise CannotRun(f"{name!r} is not a case of {op.name}: {error}") from error
        if chosen := [name for name in names if name_filter in name]:
            selection[op.name] = chosen
    if not selection:
        raise CannotRun(f"no case of {', '.join(op_names or OPS)} has {name_filter!r} in its name")
    return selection


def list_cases(
    op_names: Sequence[str], own_cases: Sequence[str], name_filter: str, console: Console, seed: int | None = None
) -> None:
    for op_name, names in select(op_names, own_cases, name_filter, seed).items():
        console.print(*(f"{op_name:{max(map(len, OPS))}}  {name}" for name in names), sep="\n", soft_wrap=True)


def timing_device(command: str = "bench") -> torch.device:
    if not torch.cuda.is_available():
        raise CannotRun(f"{command} needs a GPU, and torch finds none. `atom-backend check` works without one.")
    if INTERPRETED.value:
        raise CannotRun(f"{command} cannot time Triton's interpreter; unset TRITON_INTERPRET")
    return torch.device("cuda", torch.cuda.current_device())


def run_bench(
    op_names: Sequence[str],
    own_cases: Sequence[str],
    name_filter: str,
    json_path: Path | None,
    console: Console,
    on_host: bool = False,
    seed: int | None = None,
) -> bool:
    """Returns whether the run finished with our result right in every row."""
    selection = select(op_names, own_cases, name_filter, seed)
    pool = RandomPool(timing_device())
    gpu, versions = processor_of(pool.device).name, installed_versions(LIBRARIES + ENGINES)
    try:
        lines = JsonLines(json_path, {"gpu": gpu, "versions": versions}) if json_path else None
    except OSError as error:
        raise CannotRun(f"cannot write to {json_path}: {error.strerror}") from error
    console.print(gpu, *(f"{name} {version}" for name, version in versions.items()), sep=", ", soft_wrap=True)
    clock = " on the host" if on_host else ""
    console.print(f"Times are microseconds a call{clock}. The ratio is the fastest peer's time over atom's.")

    rows: list[Row] = []
    try:
        for op_name, names in selection.items():
            table = OpTable(console, OPS[op_name], names)
            for name in names:
                rows.append(measure(OPS[op_name], name, pool, on_host))
                table.add(rows[-1])
                if lines:
                    lines.append(rows[-1])
    except DeviceLost as error:
        console.print(f"Stopped at {op_name} {name!r}: {error}", style="red", soft_wrap=True)
        return False
    except OSError as error:
        console.print(f"Stopped: cannot write to {json_path}: {error.strerror}", style="red", soft_wrap=True)
        return False
    finally:
        print_summary(console, rows)
    return not any(OURS in row.errors for row in rows)
