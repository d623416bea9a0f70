"""`sglang serve --attention-backend atom` on small sparse models. `pytest -s` prints the figures."""

import pytest

from tests.helpers import sparse_servers as checks
from tests.plugins.sglang.servers import ATOM, FP8, Server

pytestmark = pytest.mark.hopper

DUMMY = ["--load-format", "dummy", "--tool-call-parser", "deepseekv32", "--skip-server-warmup"]
COMMON = [
    *DUMMY,
    *("--context-length", "16384", "--max-total-tokens", "65536", "--max-running-requests", "8"),
    *("--chunked-prefill-size", "2048", "--cuda-graph-bs-decode", "2", "8", "--cuda-graph-bs-prefill", "64", "1024"),
]
ENVIRONMENT = {
    "SGLANG_DSV4_FP4_EXPERTS": "0",
    "SGLANG_OPT_FP8_WO_A_GEMM": "0",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "SGLANG_ENABLE_DETERMINISTIC_FLASHINFER_BI_KERNELS": "0",  # which older FlashInfer releases lack
}
EAGER_PREFILL = ["--disable-prefill-cuda-graph"]
EAGLE = [
    *("--speculative-algorithm", "EAGLE", "--speculative-num-steps", "3"),
    *("--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"),
]
# The model, its further arguments, and the layers that attend. With none, no stock kernel runs beside ours.
SERVERS = {
    "v32-eagle": ("v32", [*EAGLE, *EAGER_PREFILL], 4),
    "glm-packed": ("glm", [*FP8, *EAGER_PREFILL], 3),
    "v4-eagle": ("v4", ["--swa-full-tokens-ratio", "0.5", *FP8, *EAGLE, *EAGER_PREFILL], 4),
    "v32-alone": ("v32", [], None),
    "v32-invariant": ("v32", ["--enable-deterministic-inference", *EAGER_PREFILL], None),
}


@pytest.fixture(scope="module")
def surveyed(request, tmp_path_factory):
    def start(name):
        model, arguments, layers = SERVERS[name]
        folder = tmp_path_factory.mktemp(f"sglang-{name}", numbered=False)
        probes = {"PROBES": f"tests.plugins.sglang.sparse_probes:{'Compared' if layers else 'Peaked'}"}
        small = checks.small_model(folder / "model", model)
        return Server(small, folder, [*ATOM, *COMMON, *arguments], ENVIRONMENT | probes)

    with checks.surveying(request, SERVERS, start) as surveyed:
        yield surveyed


class TestServers(checks.SparseServerTests):
    servers = SERVERS

    @pytest.mark.parametrize("invariant", ["v32-invariant"])
    def test_invariant_answers_do_not_depend_on_neighbours_or_the_cache(self, surveyed, invariant):
        found = surveyed(invariant)
        assert found.together == found.alone == found.cached
