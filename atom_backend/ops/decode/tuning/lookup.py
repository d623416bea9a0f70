"""Finds the tuning of a GPU: in the user's folder first, then among the shipped tables."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from atom_backend import envs
from atom_backend.ops.decode.tuning.table import (
    DamagedTable,
    SharingCosts,
    SplitPolicy,
    TuningTable,
    UnknownFormat,
    read_table,
)
from atom_backend.runtime.devices import Processor
from atom_backend.runtime.folders import config_folder

logger = logging.getLogger("atom_backend")

SHIPPED_FOLDER = Path(__file__).parents[3] / "configs" / "tuning"


@dataclass(frozen=True)
class Tuning:
    """For one kind of cache."""

    policies: Mapping[int, SplitPolicy]  # by the rows of a tile
    tile_rows: Mapping[int, int]  # by a request's query rows
    sharing: Mapping[int, SharingCosts] = field(default_factory=dict)  # by the rows of a tile

    def tile_for(self, query_rows: int, tiles: Sequence[int]) -> int:
        """`tiles` can serve that many rows, and the first is the default."""
        tuned = self.tile_rows.get(query_rows, tiles[0])
        return tuned if tuned in tiles else tiles[0]


def _named_folder() -> str:
    return envs.TUNING_DIR.get()


def user_folder() -> Path:
    named = _named_folder()
    # Unlike pathlib's, this does not raise for a user who has no home.
    return Path(os.path.expanduser(named)) if named else config_folder() / "tuning"  # noqa: PTH111


def table_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json" and path.name[0] != ".")


def given_twice(paths: Iterable[Path]) -> DamagedTable:
    return DamagedTable(f"tuning tables {' and '.join(map(str, paths))}: field gpu is the same in each; keep one")


def _users_tables(folder: Path, processor: Processor) -> dict[Path, TuningTable]:
    try:
        paths = table_paths(folder)
    except OSError as error:
        if _named_folder():
            logger.warning("ATOM_TUNING_DIR is %s (%s); using the shipped tables", folder, error.strerror)
        return {}
    tables = {}
    for path in paths:
        try:
            tables[path] = read_table(path)
        except UnknownFormat as error:  # servers of two releases may share the folder
            logger.warning("%s; it is not used", error)
    own = {path: table for path, table in tables.items() if table.is_for(processor.name, processor.sm_count)}
    if len(own) > 1:
        raise given_twice(own)
    for path, table in () if own else tables.items():
        logger.warning(
            "tuning table %s is not used: fields gpu and sm_count are %r and %d, but this is %r with %d SMs",
            *(path, table.gpu, table.sm_count, processor.name, processor.sm_count),
        )
    return own


def shipped_tables(processor: Processor) -> dict[Path, TuningTable]:
    """The GPU's own first, then by nearness in SM count, then by how well they did on shapes outside their fit."""

    def distance(table: TuningTable) -> tuple[bool, int, float]:
        is_foreign = not table.is_for(processor.name, processor.sm_count)
        return is_foreign, abs(table.sm_count - processor.sm_count), table.held_out.worst_loss if table.held_out else 1

    tables = [(path, read_table(path)) for path in table_paths(SHIPPED_FOLDER)]
    return dict(sorted(tables, key=lambda entry: distance(entry[1])))


@functools.cache
def tables_for(processor: Processor, folder: Path) -> dict[Path, TuningTable]:
    """In the order in which they are consulted. A process reads them once."""
    tables = _users_tables(folder, processor) | shipped_tables(processor)
    logger.info("decode is tuned by %s", next(iter(tables)))
    return tables


def merge(consulted: Iterable[TuningTable], processor: Processor, is_fp8: bool) -> Tuning:
    """Each entry comes from the first table that has it. Tiles come only from this GPU's own."""
    tables = list(consulted)[::-1]
    policies: dict[int, SplitPolicy] = {rows: policy for table in tables for rows, policy in table.decode.items()}
    tile_rows: dict[int, int] = {}
    sharing: dict[int, SharingCosts] = {}
    for table in tables:
        sharing.update((table.sharing_fp8 if is_fp8 else table.sharing).items())
        if is_fp8:  # version 1 has one set of constants for every cache
            policies.update((table.decode if table.format_version == 1 else table.decode_fp8).items())
        if table.is_for(processor.name, processor.sm_count):
            tile_rows.update(table.tile_rows_fp8 if is_fp8 else table.tile_rows)
    return Tuning(policies, tile_rows, sharing)


@functools.cache
def _merged(processor: Processor, folder: Path, is_fp8: bool) -> Tuning:
    return merge(tables_for(processor, folder).values(), processor, is_fp8)


def tuning_for(processor: Processor, is_fp8: bool) -> Tuning:
    return _merged(processor, user_folder(), is_fp8)
