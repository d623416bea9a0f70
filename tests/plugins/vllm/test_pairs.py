"""A server on atom and one on vLLM's own backend, as the two sides of a prefill/decode pair."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.utils.torch_utils import set_default_torch_dtype

from atom_backend.tools.accuracy.catalog import select as select_cases
from atom_backend.tools.accuracy.servers import with_atom
from atom_vllm.backend import AtomBackend
from tests.helpers.servers import Model, random_prompts
from tests.plugins.vllm.probes import Probes
from tests.plugins.vllm.servers import Server
from tests.plugins.vllm.sparse_worker import V4Worker, V32Worker, sparse_config
from tests.plugins.vllm.test_selection import select
from tests.plugins.vllm.test_sparse_layers import EXACT_CACHE
from tests.plugins.vllm.worker import Worker, engine_config

in_process = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")


def nixl():
    return {"kv_transfer_config": KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")}


class WithoutTransport(base_worker.NixlBaseConnectorWorker):
    def __init__(self, config, backends):
        self.vllm_config, self.attn_backends, self._supports_pp_hma = config, backends, False
        self.kv_cache_config = SimpleNamespace(kv_cache_groups=[])

    def __del__(self):
        pass


def handshake(config, backends):
    """The hash that NIXL's two sides compare."""
    worker = WithoutTransport(config, backends)
    name = worker._compat_backend_name()
    assert worker.attn_backends is backends
    return base_worker.compute_nixl_compatibility_hash(config, name)


@in_process
@pytest.mark.parametrize(("name", "cache"), [("v3", "auto"), ("v3", "fp8"), ("v32", "auto"), ("v32", "fp8_ds_mla")])
def test_the_same_flags_give_the_same_handshake_and_block_size(model, tmp_path, name, cache):
    def side(backend, cache=cache):
        flags = {"attention_backend": backend, "kv_cache_dtype": cache, "block_size": None, **nixl()}
        config = (
            engine_config(model, dtype="bfloat16", **flags) if name == "v3" else sparse_config(tmp_path, name, **flags)
        )
        chosen = select(config, dtype=config.model_config.dtype, kv_cache_dtype=cache, use_sparse=name != "v3")
        assert issubclass(chosen, AtomBackend) == (backend == "atom")
        return handshake(config, [chosen]), chosen.get_preferred_block_size(16)

    assert side("atom") == side(None)
    assert side("atom")[0] != side(None, "fp8_ds_mla" if name == "v32" and cache == "auto" else "bfloat16")[0]


@in_process
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_hy4_pairs_with_the_backend_that_its_layer_takes_for_its_sinks(tmp_path, cache):
    from vllm.models.hy_v4.nvidia.attention import HYV4MLAAttention

    def side(backend):
        config = sparse_config(tmp_path, "hy4", attention_backend=backend, kv_cache_dtype=cache, **nixl())
        layer = SimpleNamespace(kv_lora_rank=512, qk_rope_head_dim=64, is_sparse=True, num_local_heads=2)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            chosen = HYV4MLAAttention._resolve_sink_backend(layer, cache)
        assert issubclass(chosen, AtomBackend) == (backend == "atom")
        return handshake(config, [chosen]), chosen.get_preferred_block_size(16)

    assert side("atom") == side(None)


@in_process
@pytest.mark.parametrize("name", ["v32", "v4"])
def test_layers_that_pair_with_stock_run_a_step_and_hash_no_name_of_ours(tmp_path, monkeypatch, name):
    config = sparse_config(tmp_path, name, **nixl())
    worker = V4Worker(config, {0: 200}, 1) if name == "v4" else V32Worker(config, {0: 200})
    assert worker.step({0: 1}) < EXACT_CACHE
    monkeypatch.setattr(base_worker, "compute_nixl_compatibility_hash", lambda config, name: name)
    with set_current_vllm_config(config):
        names = [handshake(config, [backend]) for backend in get_current_attn_backends(config)]
    assert len(names) > 1 and "ATOM" not in names


@in_process
def test_the_probe_tells_one_steps_bytes_from_anothers(model):
    probes = []
    for tokens in 3, 3, 2:
        worker, probe = Worker(engine_config(model, **nixl())), Probes()
        probe.vllm_config = worker.config
        probe.watch_cache_writes()
        worker.step({0: tokens})
        probes.append(probe.cache_writes_seen()["digests"])
    assert probes[0] == probes[1] != probes[2] and probes[0][0].startswith("[3, 1152] ")


@pytest.mark.gpu
@pytest.mark.parametrize("case", select_cases(["vllm-v3-quick", "vllm-v3-fp8", "vllm-v32-fp8"]), ids=lambda c: c.name)
def test_the_same_prompts_give_the_same_cache_bytes(tmp_path, case):
    """In the first layer, whose inputs no attention has rounded. One prompt takes each form."""
    model, flags = Model(tmp_path / "model", case.random_model), [*case.args, "--enforce-eager"]
    with ExitStack() as stack:
        servers, written = [], []
        for name, arguments in ("stock", flags), ("atom", with_atom(flags)):
            (tmp_path / name).mkdir()
            servers.append(Server(model, tmp_path / name, arguments, {}, cold=False))
            stack.callback(servers[-1].stop)
        for server in servers:
            server.wait_until_ready()
            server.probe("watch_cache_writes")
            for prompt in random_prompts([7, 3000], seed=0):
                server.answer([prompt], 1, "pair")
            written.append(server.probe("cache_writes_seen")["digests"])
    print(*written, sep="\n")
    assert written[0] == written[1] and len(written[0]) >= 3
