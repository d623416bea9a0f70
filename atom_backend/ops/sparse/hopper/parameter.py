"""The parameter of the Hopper sparse kernels, as call.cuh declares it."""

from atom_backend.kernels.structs import CALL, call_shape_fields
from atom_backend.ops.sparse.args import Source, SparseCall
from atom_backend.ops.sparse.formats import KvFormat, slot_stride
from atom_backend.ops.sparse.hopper.schedule import TokenSchedule
from atom_backend.ops.sparse.hopper.unpacking import groups_of
from atom_backend.runtime.structs import DIVISOR, I64, INT, POINTER, U64, Packer, Struct, divisor_fields

_SOURCE = Struct(
    "Source",
    **dict.fromkeys(("cache", "indices", "lengths"), POINTER),
    **dict.fromkeys(("page_bytes", "row_bytes", "indices_token", "indices_step"), I64),
    page_size=DIVISOR,
    **dict.fromkeys(("slots", "width", "first_group"), INT),
)
COPY_ARRAYS = ("keys", "picked_groups", "slot_ends", "claimed", "groups", "places")
_COPY = Struct("UnpackedCopy", **dict.fromkeys(COPY_ARRAYS, POINTER), claim_words=INT, capacity=INT)
SPARSE_CALL = Struct(
    "SparseCall",
    CALL,
    sources=[_SOURCE] * 2,
    schedule=Struct("TokenSchedule", whole_tokens=INT, split_tokens=INT, split_workers=DIVISOR),
    key_policy=U64,
    copy=_COPY,
    tokens=INT,
    team_tokens=INT,
)
_ADDRESSES = (
    *("q_latent", "q_rope", "sources[0].cache", "sources[0].indices", "sources[0].lengths"),
    *("sources[1].cache", "sources[1].indices", "sources[1].lengths", "sink", "kv_scale", "partial_out"),
    *("out", "lse", "partial_stats"),
)
PACKER = Packer(SPARSE_CALL, *_ADDRESSES)
PACKER_WITH_COPY = Packer(SPARSE_CALL, *_ADDRESSES, *(f"copy.{name}" for name in COPY_ARRAYS))
NO_COPY = {f"copy.{name}": 0 for name in _COPY.leaves}


def shape_fields(call: SparseCall) -> dict[str, float]:
    """The fields that depend on neither addresses nor the variant."""
    return {
        **call_shape_fields(call.q_latent, call.q_rope, call.out, call.lse),
        "q_scale": 0,
        "tokens": call.out.shape[0],
        "logit_scale": call.logit_scale,
        "value_scale": call.value_scale,
        **_source_fields("sources[0]", call.sources[0], call.kv_format, 0),
        **_source_fields("sources[1]", call.sources[1], call.kv_format, groups_of(call.sources[0])),
    }


def schedule_fields(schedule: TokenSchedule) -> dict[str, float]:
    return {
        "workers": schedule.workers,
        "schedule.whole_tokens": schedule.whole_tokens,
        "schedule.split_tokens": schedule.split_tokens,
        **divisor_fields("schedule.split_workers", schedule.split_workers),
    }


def _source_fields(path: str, source: Source, kv_format: KvFormat, first_group: int) -> dict[str, int]:
    cache, indices = source.cache, source.indices
    return {
        f"{path}.page_bytes": cache.stride(0) * cache.element_size(),
        f"{path}.row_bytes": slot_stride(cache, kv_format) * cache.element_size(),
        f"{path}.indices_token": indices.stride(0),
        f"{path}.indices_step": indices.stride(1),
        **divisor_fields(f"{path}.page_size", cache.shape[1]),
        f"{path}.slots": source.slots,
        f"{path}.width": indices.shape[1],
        f"{path}.first_group": first_group,
    }
