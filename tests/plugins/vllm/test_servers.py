"""`vllm serve --attention-backend atom` on a GPU, against transformers in float32 and vLLM's own backends.

A start takes minutes, so the servers that the selected tests name start together (about 3 GB of GPU memory each), each
is surveyed as soon as it is ready, and the tests judge the surveys. `pytest -s` prints the figures.
"""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.servers import with_atom
from tests.helpers.servers import Model, random_prompts
from tests.plugins.vllm.servers import Server

pytestmark = pytest.mark.gpu

ALLOWED_RATIO = 1.25
PROMPTS = random_prompts([5, 17, 63, 64, 65, 129, 300, 700, 1000, 1500, 2049, 2100, 3000, 4200, 6500, 8000], seed=0)
NEW_TOKENS = 128  # 2,048 in all
STOCK_ATTENTION = re.compile(r"flash|fmha|merge_attn|_fwd_(grouped_)?kernel_stage|mla_combine|get_mla_meta", re.I)

CASES = {case.name.removeprefix("vllm-v3").removeprefix("-"): case.args for case in select(["vllm-v3", "vllm-v3-*"])}
ARGUMENTS = {
    "stock": CASES[""],
    "stock-fp8": CASES["fp8"],
    "default": with_atom(CASES[""]),
    "invariant": with_atom(CASES["quick"]),
    **{name: with_atom(CASES[name]) for name in ("fp8", "own-draft", "mtp", "ngram", "stock-prefill")},
}
# Each of our servers, and the stock server with the same cache.
BASELINES = dict.fromkeys(["default", "own-draft", "mtp", "ngram", "stock-prefill", "invariant"], "stock")
BASELINES["fp8"] = "stock-fp8"


def survey(name, server):
    found = SimpleNamespace(errors={}, ready_seconds=server.wait_until_ready(), builds_when_ready=server.our_builds())
    print(f"\n{name}: ready in {found.ready_seconds:.0f} s", flush=True)

    def measure(case, salt):
        found.errors[case] = server.error(PROMPTS, NEW_TOKENS, salt)
        print(f"{name}, {case}: log-probability error {found.errors[case]:.4f}", flush=True)

    measure("fresh", "first")
    measure("prefix cached", "first")
    totals = server.client.totals()
    found.cached_tokens, found.drafted, found.accepted = totals["cached"], totals["drafted"], totals["accepted"]
    server.probe("cut_context_into_chunks_of", 1024)
    measure("context in chunks", "second")
    found.chunks = server.probe("chunks_seen")["count"]

    if name in BASELINES:
        draw = random.Random(0)
        lengths = [round(2 ** draw.uniform(0, 12.9)) for _ in range(200)]
        server.answer(random_prompts(lengths, seed=1), 4, "random")
    if name == "invariant":
        found.together, found.alone, found.cached = server.answer_three_ways(PROMPTS)
        print(f"{name}: answers agree: {found.together == found.alone == found.cached}", flush=True)

    server.probe("start_kernel_trace")
    server.answer([PROMPTS[0], PROMPTS[-3]], 8, "trace")
    found.kernels = server.probe("stop_kernel_trace")["kernels"]
    found.builds_at_end = server.our_builds()
    found.log = server.log_path.read_text()
    server.stop()
    print(
        f"{name}: {found.accepted:.0f} of {found.drafted:.0f} drafts accepted, up to {found.chunks} context chunks,",
        f"{len(found.builds_at_end) - len(found.builds_when_ready)} builds after ready, attention kernels:",
        sorted({kernel[:40] for kernel in found.kernels if "atom_" in kernel or STOCK_ATTENTION.search(kernel)}),
        flush=True,
    )
    return found


@pytest.fixture(scope="module")
def surveyed(request, tmp_path_factory, device):
    names = {test.callspec.params["name"] for test in request.session.items if test.path == request.path}
    names |= {BASELINES[name] for name in names & BASELINES.keys()}
    model, servers = Model(tmp_path_factory.mktemp("model")), {}
    with ThreadPoolExecutor(16) as pool:
        try:
            for name in sorted(names):
                servers[name] = Server(
                    model,
                    tmp_path_factory.mktemp(name, numbered=False),
                    ARGUMENTS[name],
                    environment={"VLLM_BATCH_INVARIANT": "1"} if name == "invariant" else {},
                    cold=name == "default",
                )
            model.load_reference(device)
            surveys = {name: pool.submit(survey, name, server) for name, server in servers.items()}
            yield lambda name: surveys[name].result()
        finally:
            for server in servers.values():
                server.stop()


@pytest.mark.parametrize("case", ["fresh", "prefix cached", "context in chunks"])
@pytest.mark.parametrize("name", BASELINES)
def test_error_is_near_the_stock_backends(surveyed, name, case):
    ours, stock = surveyed(name).errors[case], surveyed(BASELINES[name]).errors[case]
    print(f"{name}, {case}: {ours:.4f} against {stock:.4f}, ratio {ours / stock:.2f}")
    assert ours <= ALLOWED_RATIO * stock


@pytest.mark.parametrize("name", BASELINES)
def test_prefixes_were_cached_and_contexts_cut(surveyed, name):
    assert surveyed(name).cached_tokens > sum(map(len, PROMPTS)) / 2
    assert surveyed(name).chunks >= 3 or name == "invariant"  # which never expands a context


@pytest.mark.parametrize("name", ["own-draft"])
def test_most_drafts_are_accepted(surveyed, name):
    found = surveyed(name)
    assert found.accepted >= found.drafted / 2 > 1000


@pytest.mark.parametrize("name", ["mtp", "ngram"])
def test_drafts_are_verified(surveyed, name):
    assert surveyed(name).drafted > 1000


@pytest.mark.parametrize("name", ["default", "fp8", "own-draft", "mtp", "ngram"])
def test_a_profile_shows_our_kernels_and_no_stock_attention(surveyed, name):
    kernels = surveyed(name).kernels
    assert any(re.match("atom_.*decode", kernel) for kernel in kernels)
    assert any(re.match("atom_.*prefill", kernel) for kernel in kernels)
    assert not list(filter(STOCK_ATTENTION.search, kernels))


@pytest.mark.parametrize("name", ["stock", "stock-fp8"])
def test_a_stock_server_runs_nothing_of_ours(surveyed, name):
    found = surveyed(name)
    assert any(map(STOCK_ATTENTION.search, found.kernels))
    assert not [kernel for kernel in found.kernels if kernel.startswith("atom_")]
    assert not found.builds_at_end


@pytest.mark.parametrize("name", ["stock-prefill"])
def test_the_users_prefill_runs_beside_our_merge(surveyed, name):
    kernels = " ".join(surveyed(name).kernels)
    assert "FlashAttnFwd" in kernels and not re.search(r"atom_\w*prefill", kernels)
    assert "atom_merge" in kernels and "merge_attn_states" not in kernels


@pytest.mark.parametrize("name", BASELINES)
def test_nothing_of_ours_compiles_after_ready(surveyed, name):
    found = surveyed(name)
    assert "built kernel" in found.log
    assert any(build.endswith(".cubin") for build in found.builds_when_ready) == (name == "default")  # the cold one
    assert found.builds_at_end == found.builds_when_ready


@pytest.mark.parametrize("name", ["default"])
def test_default_settings_capture_full_graphs(surveyed, name):
    assert re.search(r"Capturing.*FULL", surveyed(name).log)


@pytest.mark.parametrize("name", ["invariant"])
def test_invariant_answers_do_not_depend_on_neighbours_or_the_cache(surveyed, name):
    found = surveyed(name)
    assert found.together == found.alone == found.cached
