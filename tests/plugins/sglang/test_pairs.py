"""A server on atom and one on SGLang's own backend, as a prefill/decode pair or as users of one HiCache store."""

import dataclasses
from contextlib import ExitStack
from unittest import mock

import pytest
from sglang.srt.disaggregation.common import conn
from sglang.srt.plugins import load_plugins

from atom_backend.runtime.devices import H100
from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.servers import with_atom
from atom_sglang import config, stand_ins
from tests.helpers.selection import in_full
from tests.helpers.servers import Model, random_prompts
from tests.helpers.sparse_models import write_config
from tests.plugins.sglang.servers import ATOM, FP8, NO_GRAPHS, STOCK, CpuServer, Server
from tests.plugins.sglang.test_launch import resolve

HICACHE = "--enable-hierarchical-cache --hicache-mem-layout page_first --hicache-storage-backend file"
# What differs between any two launches, and the choices of kernels.
NOT_THE_CACHES = {"--attention-backend", "--launch-command"}


@pytest.fixture
def flags_of(small_model, tmp_path):
    """The resolved flags of a launch on a Hopper GPU."""
    load_plugins()

    def resolved(name, flags):
        model = str(small_model.folder) if name == "v3" else write_config(tmp_path, name)
        with stand_ins.as_if_on(H100):
            arguments = resolve(model, f"--device cuda --random-seed 0 {flags}")
            return config.describe(arguments, config.target_model(arguments)).flags

    return resolved


def decode_accepts(prefill, decode):
    """SGLang's own check of a prefill server, on the answer that its bootstrap server would give."""
    sizes = dict.fromkeys(["attn_tp_size", "attn_cp_size", "dp_size", "pp_size"], 1)
    cache = {"page_size": prefill["--page-size"], "kv_cache_dtype": prefill["--kv-cache-dtype"]}
    info = conn.PrefillServerInfo(**sizes, **cache, follow_bootstrap_room=True)
    manager = mock.MagicMock(prefill_info_table={}, kv_cache_dtype_str=decode["--kv-cache-dtype"], **sizes)
    manager.configure_mock(
        dsv41_spec_layout=None, dcp_size=1, kv_args=mock.Mock(page_size=decode["--page-size"], state_types=[])
    )
    manager.supported_versions = getattr(conn, "LEGACY_VERSIONS", None)
    with mock.patch.object(conn.requests, "get") as get:
        get.return_value = mock.Mock(status_code=200, json=lambda: dataclasses.asdict(info))
        return conn.CommonKVManager.try_ensure_parallel_info(manager, "prefill")


@pytest.mark.sglang_on_cpu
@pytest.mark.parametrize("cache", ["", "--kv-cache-dtype fp8_e4m3"], ids=["auto", "fp8"])
@pytest.mark.parametrize("name", ["v3", "v32", "v4"])
def test_sglangs_check_accepts_either_side_on_atom(flags_of, name, cache):
    for backends in ("", "--attention-backend atom"), ("--attention-backend atom", ""):
        prefill, decode = (
            flags_of(name, f"{backend} {cache} --disaggregation-mode {mode}")
            for backend, mode in zip(backends, ["prefill", "decode"], strict=True)
        )
        assert decode_accepts(prefill, decode)
    with pytest.raises(RuntimeError, match="Page size mismatch"):
        decode_accepts(prefill | {"--page-size": 2}, decode)


@pytest.mark.sglang_on_cpu
@pytest.mark.parametrize("use", [HICACHE, "--disaggregation-mode prefill"], ids=["HiCache", "prefill"])
@pytest.mark.parametrize("name", ["v3", "v32", "v4"])
def test_atom_changes_no_other_resolved_argument(flags_of, name, use):
    stock, ours = (flags_of(name, f"{backend} {use}") for backend in ("", "--attention-backend atom"))
    assert stock["--attention-backend"] == {"v3": "fa3", "v32": "dsa", "v4": "dsv4"}[name]
    assert {flag for flag in stock if flag[0] == "-" and stock[flag] != ours[flag]} <= NOT_THE_CACHES


def assert_same_cache_bytes(start, folder, stock, ours, lengths):
    """In the first layer, whose inputs no attention has rounded. The second prompt continues the first."""
    with ExitStack() as stack:
        servers, written = [], []
        for name, flags in ("stock", stock), ("atom", ours):
            (folder / name).mkdir()
            servers.append(start(folder / name, [*flags, *NO_GRAPHS]))
            stack.callback(servers[-1].stop)
        first, more = random_prompts(lengths, seed=0)
        for server in servers:
            server.wait_until_ready()
            server.probe("watch_cache_writes")
            for prompt in first, first + more:
                server.answer([prompt], 1, "pair")
            written.append(sorted(key for key in server.probe("seen") if key.startswith("cache ")))
    print(*written, sep="\n")
    assert written[0] == written[1] and len(written[0]) >= 2


@pytest.mark.sglang_on_cpu
@pytest.mark.parametrize("cache", [in_full([]), in_full(FP8)], ids=["auto", "fp8"])
def test_the_same_prompts_give_the_same_cache_bytes_on_the_cpu(small_model, tmp_path, cache):
    def start(folder, flags):
        return CpuServer(small_model, folder, flags, {})

    assert_same_cache_bytes(start, tmp_path, [*STOCK, *cache], [*ATOM, *cache], [40, 5])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", select(["sglang-v3-quick", "sglang-v3-fp8", "sglang-glm-packed"]), ids=lambda c: c.name
)
def test_the_same_prompts_give_the_same_cache_bytes(tmp_path, case):
    model = Model(tmp_path / "model", case.random_model)

    def start(folder, flags):
        return Server(model, folder, flags, case.env)

    assert_same_cache_bytes(start, tmp_path, case.parity.stock_args or case.args, with_atom(case.args), [3000, 7])
