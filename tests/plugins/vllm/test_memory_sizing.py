"""Servers whose cache vLLM sizes itself, and maps only in part while it warms up.

vLLM stops if another process frees GPU memory during its profile, so run this file alone on an idle GPU.
"""

import pytest

from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.kernel_checks import KernelWatch
from atom_backend.tools.accuracy.models import write_model
from atom_backend.tools.accuracy.parity import mean_error, random_prompts
from atom_backend.tools.accuracy.processes import log_tail, read_log
from atom_backend.tools.accuracy.servers import NeverCameUp, start_server, with_atom
from tests.helpers.servers import START_SECONDS

pytestmark = pytest.mark.hopper

PROMPTS = random_prompts([40, 700, 2500, 8000], seed=0)
ALLOWED_GAP = 0.15  # between decode's and prefill's log-probabilities; a sound server's is under 0.1


@pytest.mark.parametrize("name", ["vllm-v3-quick", "vllm-glm-packed", "vllm-v4"])
def test_a_server_starts_and_answers_without_a_fixed_cache_size(name, tmp_path):
    (case,) = select([name])
    flags = [*with_atom(case.args), "--gpu-memory-utilization", "0.2"]
    fixed_size = flags.index("--kv-cache-memory-bytes")
    del flags[fixed_size : fixed_size + 2]
    flags += ["--worker-extension-cls", "tests.plugins.vllm.sparse_probes.Peaked"]  # pins V4's split count
    model = write_model(case.random_model, tmp_path / "model")
    server = start_server("vllm", str(model), flags, case.env, tmp_path / "server.log")
    try:
        server.wait_until_ready(START_SECONDS)
        watch = KernelWatch(server)
        assert mean_error(server.client, server.client.score, PROMPTS, 128, "salt") < ALLOWED_GAP
        assert [check.passed for check in watch.checks(PROMPTS, only_ours=True)] == [True, True]
        assert "Extended KV cache" in read_log(server.log_path)
    except NeverCameUp as error:
        pytest.fail(f"{error}:\n{log_tail(server.log_path, 200)}")
    finally:
        server.stop()
