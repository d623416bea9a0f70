"""A tuning table's format, and its files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from atom_backend.runtime.files import write_atomically


class DamagedTable(ValueError):
    """The message names the file and the field."""


class UnknownFormat(DamagedTable):
    """Presumably from a later release."""


def _number(value: object) -> object:
    """Numbers may be quoted. pydantic alone would refuse that in a choice, and take true for 1."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            raise ValueError("expected a number, with a point before any decimals") from None
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Count = Annotated[int, BeforeValidator(_number), Field(le=2**16)]
_Share = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
_TileRows = Annotated[Literal[16, 32, 64], BeforeValidator(_number)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True)


class SplitPolicy(_Record):
    """Sizes are in tiles of 64 keys. ops/decode/schedule.py explains the two schedules that these choose between."""

    least_tiles: _Count = Field(ge=1, description="A worker is left idle rather than given fewer.")
    slack: _Share = Field(
        ge=0, le=100, description="How far above an even share an aligned schedule may load a worker."
    )
    start_cost: _Count = Field(ge=0, description="What starting on a work item costs a worker.")
    margin: _Count = Field(ge=1, description="A streamed boundary nearer than this to an item's edge moves there.")


class SharingCosts(_Record):
    """What decides whether a step's shared prefixes are read once. Costs are in tiles of plain decode."""

    tile_cost: _Share = Field(gt=0, le=100, description="Of one tile of a bundle.")
    step_cost: _Share = Field(ge=0, le=1000, description="What bundling costs each worker besides.")
    slack: _Share = Field(ge=0, le=100, description="As `SplitPolicy`'s. Aligned bundles find each other's keys in L2.")


class HeldOut(_Record):
    """The policy's loss against the best forced split count, on shapes that the fit did not see."""

    shapes: _Count = Field(ge=1)
    mean_loss: _Share
    worst_loss: _Share


class TuningTable(_Record):
    format_version: Annotated[Literal[1, 2, 3], BeforeValidator(_number)]
    gpu: str = Field(min_length=1)
    sm_count: _Count = Field(ge=1)
    triton: str
    decode: dict[_TileRows, SplitPolicy] = Field(description="By the number of query rows in a tile.")
    # Version 2 adds these.
    decode_fp8: dict[_TileRows, SplitPolicy] = Field({}, description="For an fp8 cache; `decode` is the last resort.")
    tile_rows: dict[Annotated[_Count, Field(ge=1)], _TileRows] = Field({}, description="By a request's query rows.")
    tile_rows_fp8: dict[Annotated[_Count, Field(ge=1)], _TileRows] = {}
    versions: dict[str, str] = {}
    held_out: HeldOut | None = None
    # Version 3 adds these.
    sharing: dict[_TileRows, SharingCosts] = Field({}, description="By the rows of plain decode's tile.")
    sharing_fp8: dict[_TileRows, SharingCosts] = {}

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("expected an object with the fields format_version, gpu, sm_count, triton and decode")
        return fields

    def is_for(self, gpu: str, sm_count: int) -> bool:
        return (self.gpu.casefold().split(), self.sm_count) == (gpu.casefold().split(), sm_count)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for spelling, value in pairs:
        name = spelling.strip().lower()
        with suppress(ValueError):
            name = str(_number(name))
        if name in fields:
            raise ValueError(f"field {name} is given twice")
        fields[name] = value
    return fields


def _describe(problem: Any) -> str:
    field = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "missing":
        return f"field {field} is missing"
    if problem["type"] == "extra_forbidden":
        return f"field {field} is unknown"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return f"field {field} is {json.dumps(problem['input'])[:60]}; {reason}" if field else str(reason)


def read_table(path: Path) -> TuningTable:
    try:
        # From bytes, json finds the encoding itself: UTF-8, 16 or 32, with a byte-order mark or without.
        return TuningTable.model_validate(json.loads(path.read_bytes(), object_pairs_hook=_fields))
    except OSError as error:
        raise DamagedTable(f"tuning table {path} cannot be read: {error.strerror}") from error
    except ValidationError as error:
        problems = error.errors()
        if problems[0]["loc"] == ("format_version",) and problems[0]["type"] == "literal_error":
            raise UnknownFormat(f"tuning table {path}: {_describe(problems[0])}") from None
        reason = "; ".join(map(_describe, problems[:3]))
    except json.JSONDecodeError as error:
        reason = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not {error.encoding}; save it as UTF-8"
    except (ValueError, RecursionError) as error:
        reason = str(error)
    raise DamagedTable(f"tuning table {path}: {reason}. Correct it, remove it, or run `atom-backend tune`.")


def write_table(table: TuningTable, path: Path) -> None:
    write_atomically(path, table.model_dump_json(indent=2, exclude_defaults=True).encode() + b"\n")
