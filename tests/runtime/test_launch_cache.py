"""A call that repeats an earlier one skips the checks. It must still launch, and refuse, exactly what they would."""

import struct

import pytest
import torch

from atom_backend import DecodePlan, index_topk, merge_states, mla_decode, mla_prefill, sparse_mla, topk_transform
from atom_backend.ops.decode import api as decode_api
from atom_backend.ops.decode.hopper import launch as decode_launch
from atom_backend.ops.indexer import api as indexer_api
from atom_backend.ops.indexer.hopper import launch as indexer_launch
from atom_backend.ops.indexer.workspace import row_bytes
from atom_backend.ops.merge import api as merge_api
from atom_backend.ops.prefill import api as prefill_api
from atom_backend.ops.prefill.hopper import launch as prefill_launch
from atom_backend.ops.sparse import api as sparse_api
from atom_backend.ops.sparse.hopper.parameter import SPARSE_CALL
from atom_backend.ops.sparse.hopper.unpacking import least_tokens, reserved_capacity
from atom_backend.ops.sparse.workspace import workspace_bytes
from atom_backend.ops.topk import api as topk_api
from atom_backend.ops.topk.hopper.launch import PARAMS
from atom_backend.runtime import cuda_kernel, devices
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.launch_cache import LaunchCache, _layout_test
from tests.ops.decode.batches import ints, random_batch
from tests.ops.indexer import batches as indexer_batches
from tests.ops.prefill.cases import random_call
from tests.ops.sparse import batches as sparse_batches

CPU = torch.device("cpu")


def forget_launches(monkeypatch):
    for launcher in prefill_api, merge_api, sparse_api, topk_api, indexer_api:
        monkeypatch.setattr(launcher, "_launch_cache", LaunchCache())


@pytest.fixture(params=["torch's layout test", "without it"])
def launches(request, monkeypatch):
    """What would reach the driver on an H100. A tensor map shows as its address."""
    if request.param == "without it":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards", raising=False)
    seen = []
    monkeypatch.setattr(CudaKernel, "launch", lambda _, grid, parameter, *cluster: seen.append((grid, parameter)))
    forget_launches(monkeypatch)
    for module in (decode_launch, prefill_launch, indexer_launch):
        monkeypatch.setattr(module, "swizzled_tensor_map", lambda _, address, *geometry: str(address).encode())
    with devices.building_for(devices.H100):
        yield seen
    decode_launch._cache_maps.cache_clear()


def moved(value):
    if isinstance(value, dict):
        return {name: moved(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(moved, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def decode_call(**changes):
    call = random_batch([70, 3], CPU, new_tokens=[1, 1], dtype=torch.bfloat16)
    plan = DecodePlan(max_requests=2, heads=16, device=CPU, batch_invariant="batch_invariant" in changes)
    call |= {"plan": plan, "table_rows": ints([1, 0], CPU)}
    call["plan"].state.has_schedule = True  # the interpreter cannot build for a GPU
    call |= {"sink": torch.zeros(16), "kv_scale": torch.ones(1), "q_scale": 2.0}
    return call | {"out": torch.empty(2, 16, 512, dtype=torch.bfloat16), "out_lse": torch.empty(2, 16)} | changes


def nope_and_rope(rows, rope_heads):
    return torch.empty(rows, 2, 128, dtype=torch.bfloat16), torch.empty(rows, rope_heads, 64, dtype=torch.bfloat16)


def prefill_call(**changes):
    call = random_call([5], [9], CPU, dtype=torch.bfloat16)
    state = torch.empty(5, 2, 128, dtype=torch.bfloat16), torch.empty(5, 2)
    return call | {"sink": torch.zeros(2), "state": state, "out": moved(state[0]), "out_lse": moved(state[1])} | changes


def merge_call(**changes):
    call = {name: torch.empty(5, 2, 128, dtype=torch.bfloat16) for name in ("out_a", "out_b", "out")}
    return call | {name: torch.empty(5, 2) for name in ("lse_a", "lse_b", "out_lse")} | changes


def sparse_call(cache="bf16", tokens=2, extra_k=None, **changes):
    call = sparse_batches.random_batch(cache, CPU, tokens=tokens, extra_k=extra_k)
    call |= {"out": torch.empty(tokens, 16, 512, dtype=torch.bfloat16), "out_lse": torch.empty(tokens, 16)}
    return call | {"workspace": torch.empty(workspace_bytes(CPU, 16), dtype=torch.uint8)} | changes


def topk_call(**changes):
    call = {"scores": torch.zeros(2, 100), "k": 8, "page_table": ints([[0, 1]] * 2, CPU), "page_size": 64}
    call |= {name: ints([1, 0], CPU) for name in ("lengths", "row_starts", "table_rows", "offsets")}
    return call | {name: torch.empty(2, 8, dtype=torch.int32) for name in ("out", "raw_out")} | changes


def indexer_call(**changes):
    call = indexer_batches.random_batch([100, 70], [1, 1], CPU)
    call |= {"out": torch.empty(2, 32, dtype=torch.int32), "workspace": torch.empty(4096, dtype=torch.uint8)}
    return call | changes


def field(declared, path, parameter):
    offset, leaf = declared.leaves[path]
    return struct.unpack_from(leaf.code, parameter, offset)[0]


PAIR = tuple(torch.zeros(2, 16, width, dtype=torch.bfloat16) for width in (512, 64))


@pytest.mark.parametrize(
    ("function", "make", "changes"),
    [
        (mla_decode, decode_call, {}),
        (mla_decode, decode_call, {"batch_invariant": True}),
        (mla_decode, decode_call, {"q": PAIR, "sink": None, "out_lse": None, "return_lse": False}),
        (mla_prefill, prefill_call, {}),
        (mla_prefill, prefill_call, {"q": nope_and_rope(5, 2), "k": nope_and_rope(9, 1)}),
        (mla_prefill, prefill_call, {"state": None, "sink": None}),
        (merge_states, merge_call, {"tokens_with_context": 3}),
        (merge_states, merge_call, {"out_lse": None, "return_lse": False}),
        (sparse_mla, sparse_call, {"extra_k": 70, "kv_scale": torch.ones(1)}),
        (sparse_mla, sparse_call, {"q": PAIR, "lengths": None, "out_lse": None, "return_lse": False}),
        (topk_transform, topk_call, {}),
        (topk_transform, topk_call, {"raw_out": None, "row_starts": None}),
        (index_topk, indexer_call, {}),
        (index_topk, indexer_call, {"cu_seqlens_q": None, "table_rows": ints([1, 0], CPU), "max_length": 100}),
        (index_topk, indexer_call, {"page_table": ints([[0, 1]] * 2, CPU), "page_size": 50}),
    ],
)
def test_a_repeat_launches_what_a_first_call_would(launches, monkeypatch, function, make, changes):
    first = make(**changes)
    second = moved(first)
    function(**second)
    checked = launches[:]
    forget_launches(monkeypatch)
    if "plan" in first:
        first["plan"].state.launch_cache = LaunchCache()

    function(**first)
    assert launches[len(checked) :] != checked
    launches.clear()
    for launcher in decode_api, prefill_api, merge_api, sparse_api, topk_api, indexer_api:
        monkeypatch.setattr(launcher, "checks", None)
    result = function(**second)
    assert (result if function in (topk_transform, index_topk) else result[0]) is second["out"]
    assert launches == checked


@pytest.mark.parametrize(
    ("function", "make"),
    [(mla_decode, decode_call), (mla_prefill, prefill_call), (merge_states, merge_call), (sparse_mla, sparse_call)],
)
def test_a_repeat_gets_outputs_of_its_own(launches, function, make):
    call = make(out=None, out_lse=None)
    for first, second in zip(function(**call), function(**call), strict=True):
        assert (first.shape, first.dtype) == (second.shape, second.dtype) and first.data_ptr() != second.data_ptr()
        assert second.data_ptr().to_bytes(8, "little") in launches[-1][1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": True}, "scale must be a number"),
        ({"scale": [1.0]}, "scale must be a number"),
        ({"kv_lora_rank": 512.0}, "kv_lora_rank must be an integer"),
        ({"seq_lens": torch.zeros(2, dtype=torch.int64)}, "seq_lens has dtype"),
        ({"seq_lens": torch.zeros(4, dtype=torch.int32)[::2]}, "seq_lens has stride 2"),
        ({"seq_lens": torch.zeros(2, dtype=torch.int32, device="meta")}, "seq_lens is on meta"),
        ({"sink": torch.zeros(15)}, "sink has shape"),
        ({"q": (torch.zeros(2, 16, 576, dtype=torch.bfloat16), None)}, r"q\[0\] has shape"),
    ],
)
def test_a_wrong_argument_is_refused_after_a_right_call(launches, changes, message):
    call = decode_call(scale=1)
    mla_decode(**call)
    with pytest.raises((TypeError, ValueError), match=message):
        mla_decode(**call | changes)


def test_a_layout_includes_the_device(launches):
    fits = _layout_test([torch.zeros(2)])
    assert fits(torch.ones(2)) and not fits(torch.zeros(2, device="meta"))


def test_a_wrong_alias_is_refused_after_a_right_call(launches):
    call = prefill_call(out_lse=torch.empty(2, 5).T)
    mla_prefill(**call)
    with pytest.raises(ValueError, match="to write in place, pass the same view"):
        mla_prefill(**call | {"out_lse": call["state"][1].view(2, 5).T})


def test_calls_in_place_and_of_two_layouts_each_repeat(launches, monkeypatch):
    plain = merge_call()
    calls = [plain, plain | {"lse_b": torch.empty(2, 5).T}, plain | {"out": plain["out_a"], "out_lse": plain["lse_a"]}]
    for call in calls:
        merge_states(**call)
    monkeypatch.setattr(merge_api, "checks", None)
    for call in calls:
        merge_states(**call)
    assert launches[:3] == launches[3:] and len(set(launches)) == 3


def test_a_wrong_merge_is_refused_after_a_right_one(launches):
    call = merge_call(out_lse=torch.empty(2, 5).T)
    merge_states(**call)
    with pytest.raises(ValueError, match="to write in place, pass the same view"):
        merge_states(**call | {"out_lse": call["lse_b"].view(2, 5).T})
    with pytest.raises((TypeError, ValueError), match="out has dtype"):
        merge_states(**call, out_scale=1.0)


@pytest.mark.parametrize("changes", [{"sink": torch.zeros(16, dtype=torch.bfloat16)}, {"q": list(PAIR)}])
def test_arguments_that_need_converting_are_never_repeated(launches, changes):
    call = decode_call(**changes)
    mla_decode(**call)
    assert not call["plan"].state.launch_cache._launches


def test_another_tier_or_alignment_is_no_repeat(launches, monkeypatch):
    portable, call = [], decode_call()
    monkeypatch.setattr(decode_api.portable, "launch", lambda *arguments: portable.append(arguments))
    mla_decode(**call)
    mla_decode(**call | {"q": torch.zeros(2 * 16 * 576 + 1, dtype=torch.bfloat16)[1:].view(2, 16, 576)})
    monkeypatch.setenv("ATOM_KERNELS", "portable")
    mla_decode(**call)
    assert len(portable) == 2


def test_a_sparse_repeat_without_a_workspace_gets_scratch(launches):
    call = sparse_call(workspace=None)
    for _ in range(2):
        sparse_mla(**call)
        assert field(SPARSE_CALL, "schedule.split_tokens", launches[-1][1])
        assert field(SPARSE_CALL, "partial_out", launches[-1][1])


@pytest.fixture
def empty_sparse_kernels(monkeypatch):
    monkeypatch.setattr(cuda_kernel, "compile_cubin", lambda *_: b"")
    monkeypatch.setattr(cuda_kernel.builds, "history", [])
    for name in ("_kernels", "_unpacking_kernels"):  # so that no later test gets these empty ones
        monkeypatch.setattr(sparse_api.hopper, name, getattr(sparse_api.hopper, name).__wrapped__)


@pytest.mark.usefixtures("empty_sparse_kernels")
def test_a_prefill_unpacks_into_each_workspace_that_has_room(launches):
    call, start = sparse_call("v4", tokens=least_tokens(16)), workspace_bytes(CPU, 16)
    for room in (0, 2**24, 2**24, 0):
        workspace = torch.empty(start + room, dtype=torch.uint8)
        launches.clear()
        sparse_mla(**call | {"workspace": workspace})
        copies = {field(SPARSE_CALL, "copy.keys", parameter) for _, parameter in launches}
        assert copies == {workspace.data_ptr() + start if room else 0}
        assert (len(launches) >= 4) == bool(room)


@pytest.mark.usefixtures("empty_sparse_kernels")
def test_a_short_prefill_takes_the_room_that_its_workspace_has_and_is_repeated_unchecked(launches, monkeypatch):
    call = sparse_call("v4", tokens=256, workspace=torch.empty(workspace_bytes(CPU, 16) + 2**24, dtype=torch.uint8))
    call |= {
        "kv_cache": call["kv_cache"][:1].expand(1000, -1, -1),
        "indices": torch.zeros(256, 1280, dtype=torch.int32),
    }
    sparse_mla(**call)
    assert field(SPARSE_CALL, "copy.capacity", launches[-1][1]) == 0
    sparse_mla(**call, prefill=True)
    assert field(SPARSE_CALL, "copy.capacity", launches[-1][1]) == 2**24 // (64 * 512 * 2) - 1
    monkeypatch.setattr(sparse_api, "checks", None)
    call["workspace"] = call["workspace"].clone()
    sparse_mla(**call, prefill=True)
    assert field(SPARSE_CALL, "copy.keys", launches[-1][1]) == call["workspace"].data_ptr() + workspace_bytes(CPU, 16)


@pytest.mark.usefixtures("empty_sparse_kernels")
@pytest.mark.parametrize(("heads", "capacity"), [(8, 0), (16, 4096), (32, 4096)])
def test_the_copy_of_a_long_prefill_is_as_large_as_a_server_has_reserved(launches, heads, capacity):
    call = sparse_batches.random_batch("v4", CPU, tokens=1, heads=heads, k=2048, ragged=False)
    call |= {"q": call["q"].expand(3000, -1, -1), "indices": call["indices"].expand(3000, -1)}
    sparse_mla(**call | {"kv_cache": call["kv_cache"][:1].expand(10**6, -1, -1)}, prefill=True)
    assert field(SPARSE_CALL, "copy.capacity", launches[-1][1]) == reserved_capacity(3000, heads, 2048) == capacity


@pytest.mark.usefixtures("empty_sparse_kernels")
@pytest.mark.parametrize(
    ("heads", "tokens", "extra_k", "team_tokens", "has_copy"),
    [
        (32, 260, 256, 2, False),
        (32, 290, 256, 1, True),
        (32, 100, 128, 1, False),
        (32, 70, 384, 1, True),
        (32, 60, 1024, 1, False),
        (128, 35, 384, 1, False),
        (128, 35, 1024, 1, True),
        (16, 132, 1024, 1, False),
        (16, 230, 1024, 1, True),
    ],
)
def test_a_sliding_prefill_works_in_teams_or_over_a_copy(launches, heads, tokens, extra_k, team_tokens, has_copy):
    call = sparse_batches.random_batch("v4", CPU, tokens=tokens, heads=heads, k=128, extra_k=extra_k)
    sparse_mla(**call, prefill=True, sliding=True)
    parameter = launches[-1][1]
    assert field(SPARSE_CALL, "team_tokens", parameter) == team_tokens
    assert (field(SPARSE_CALL, "copy.capacity", parameter) > 0) == has_copy


@pytest.mark.usefixtures("empty_sparse_kernels")
@pytest.mark.parametrize(("tokens", "row_tiles"), [(16, 8), (17, 2)])
def test_a_window_takes_tiles_of_16_heads_only_while_each_has_an_sm(launches, tokens, row_tiles):
    sparse_mla(**sparse_batches.random_batch("v4", CPU, tokens=tokens, heads=128, k=128))
    assert launches[0][0][1] == row_tiles


def test_an_indexer_repeat_selects_from_scratch_of_its_own_into_an_output_of_its_own(launches):
    call = indexer_call(out=None, workspace=None)
    first, second = index_topk(**call), index_topk(**call)
    (_, scoring), (_, selection) = launches[2:]
    assert field(indexer_launch.PARAMS, "scores", scoring) == field(PARAMS, "scores", selection) != 0
    assert field(indexer_launch.PARAMS, "slab_lengths", scoring) == field(PARAMS, "lengths", selection)
    assert field(PARAMS, "out", selection) == second.data_ptr() != first.data_ptr()


def test_an_indexer_call_of_two_slabs_launches_both_each_time(launches):
    call = indexer_call(max_length=100, workspace=torch.empty(row_bytes(100, 32), dtype=torch.uint8))
    for _ in range(2):
        index_topk(**call)
    assert len(launches) == 8 and launches[:4] == launches[4:]
    second = [field(indexer_launch.PARAMS, name, launches[2][1]) for name in ("first_token", "q", "lengths")]
    assert second == [1, call["q"].data_ptr(), call["lengths"][1].data_ptr()]


def test_a_wrong_indexer_call_is_refused_after_a_right_one(launches):
    call = indexer_call(raw_out=torch.empty(2, 32, dtype=torch.int32))
    index_topk(**call)
    with pytest.raises(ValueError, match="are the same memory"):
        index_topk(**call | {"raw_out": call["out"]})
    with pytest.raises(ValueError, match="workspace has 16 bytes"):
        index_topk(**call | {"workspace": call["workspace"][:16]})


def test_a_top_k_repeat_reads_no_further_than_its_own_storage(launches):
    for storage in (torch.zeros(400), torch.zeros(400), torch.zeros(203)):
        topk_transform(**topk_call(scores=storage[:200].view(2, 100)))
        assert field(PARAMS, "vectors_end", launches[-1][1]) == storage.data_ptr() + storage.nbytes // 16 * 16
