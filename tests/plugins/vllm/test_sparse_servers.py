"""`vllm serve --attention-backend atom` on small sparse models. `pytest -s` prints the figures."""

import json

import pytest

from tests.helpers import sparse_servers as checks
from tests.plugins.vllm.servers import Server

pytestmark = pytest.mark.hopper

COMMON = [
    *("--attention-backend", "atom", "--load-format", "dummy", "--tokenizer-mode", "hf"),
    *("--max-model-len", "16384", "--max-num-seqs", "8", "--kernel-config", '{"enable_jit_warmup": false}'),
    *("--gpu-memory-utilization", "0.06", "--kv-cache-memory-bytes", "600000000"),
]
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3})]
DECODE_GRAPHS = ["--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
# The model, its further arguments, and the layers that attend. With none, no stock kernel runs beside ours.
SERVERS = {
    "v32-mtp": ("v32", [*MTP, *DECODE_GRAPHS], 4),
    "v32-fp8": ("v32", ["--kv-cache-dtype", "fp8", *DECODE_GRAPHS], 3),
    "glm-packed": ("glm", ["--kv-cache-dtype", "fp8_ds_mla"], 3),
    "v4-mtp": ("v4", MTP, 4),
    "v4-alone": ("v4", ["--hf-overrides", '{"num_attention_heads": 8, "o_groups": 1}'], None),  # a rank of TP 8
}


@pytest.fixture(scope="module")
def surveyed(request, tmp_path_factory):
    def start(name):
        model, arguments, layers = SERVERS[name]
        folder = tmp_path_factory.mktemp(name, numbered=False)
        extension = f"tests.plugins.vllm.sparse_probes.{'Compared' if layers else 'Peaked'}"
        arguments = [*COMMON, *arguments, "--worker-extension-cls", extension]
        return Server(checks.small_model(folder / "model", model), folder, arguments, {}, False)

    with checks.surveying(request, SERVERS, start) as surveyed:
        yield surveyed


class TestServers(checks.SparseServerTests):
    servers = SERVERS
