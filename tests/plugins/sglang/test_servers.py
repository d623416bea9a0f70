"""`sglang serve --attention-backend atom` on a GPU, against transformers in float32 and SGLang's Triton backend.

A start takes minutes, so the servers that the selected tests name start together (about 3 GB of GPU memory each), each
is surveyed as soon as it is ready, and the tests judge the surveys. `pytest -s` prints the figures; each server's log
is in pytest's temporary folder.
"""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from statistics import mean
from types import SimpleNamespace

import pytest

from tests.helpers.servers import Model, random_prompts
from tests.plugins.sglang.servers import ATOM, FP8, STOCK, Server, eagle, most_chunks

pytestmark = pytest.mark.gpu

ALLOWED_RATIO = 1.25
PROMPTS = random_prompts([5, 17, 63, 64, 65, 129, 300, 700, 1000, 1500, 2049, 2100, 3000, 4200, 6500, 8000], seed=0)
NEW_TOKENS = 128  # 2,048 in all
CASES = ["fresh", "prefix hit", "prefix in chunks", "prefix in one shot"]
STOCK_ATTENTION = re.compile(r"^_fwd_\w*kernel|flash_?(attn|mla|fwd)|fmha|^(?!atom_).*merge_?(attn_)?state", re.I)

SMALL = ["--max-total-tokens", "100000", "--max-running-requests", "32", "--chunked-prefill-size", "2048"]
FEW_GRAPHS = ["--cuda-graph-bs-decode", "1", "4", "24", "--cuda-graph-bs-prefill", "32", "128", "256"]
# SGLang expands prefixes of 8k tokens or more, in chunks of 128k. Its own code does so here too, at lower limits.
SHORT_CHUNKS = {"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "1024", "SGLANG_MAX_KV_CHUNK_CAPACITY": "4096"}


def server_arguments(model):
    return {
        "stock": [*STOCK, *FEW_GRAPHS],
        "stock-fp8": [*STOCK, *FEW_GRAPHS, *FP8],
        "default": ATOM,
        "fp8": [*ATOM, *FEW_GRAPHS, *FP8],
        "own-draft": [*ATOM, *FEW_GRAPHS, *eagle(model, own_draft=True)],
        "mtp-page64": [*ATOM, *FEW_GRAPHS, *eagle(model, own_draft=False), "--page-size", "64"],
        "our-decode": [*STOCK, *FEW_GRAPHS, "--decode-attention-backend", "atom", "--page-size", "16"],
        "our-prefill": [*STOCK, *FEW_GRAPHS, "--prefill-attention-backend", "atom"],
        "deterministic": [*ATOM, *FEW_GRAPHS, "--enable-deterministic-inference"],
    }


ALL_OURS = ["default", "fp8", "own-draft", "mtp-page64"]
# Each of our servers, and the stock server with the same cache.
BASELINES = dict.fromkeys([*ALL_OURS, "our-decode", "our-prefill", "deterministic"], "stock") | {"fp8": "stock-fp8"}


def continued(seed):
    """The prompts, each with more new tokens than the few prefill graphs hold."""
    return [old + new for old, new in zip(PROMPTS, random_prompts([270] * len(PROMPTS), seed), strict=True)]


def survey(name, server):
    found = SimpleNamespace(errors={}, counts={}, ready_seconds=server.wait_until_ready())
    found.builds_when_ready = server.our_builds()
    print(f"\n{name}: ready in {found.ready_seconds:.0f} s", flush=True)
    server.probe("start_watching")

    def measure(case, *batches):
        found.errors[case] = mean(server.error(prompts, NEW_TOKENS, "shared") for prompts in batches)
        found.counts[case] = server.counts()
        print(f"{name}, {case}: log-probability error {found.errors[case]:.4f}", dict(+found.counts[case]), flush=True)

    measure("fresh", PROMPTS)
    measure("prefix hit", continued(seed=1))
    server.probe("stop_replaying_graphs")
    measure("prefix in chunks", continued(seed=2))
    measure("prefix in one shot", *([prompt] for seed in (3, 4) for prompt in continued(seed)[9:13]))
    for seed, fault in enumerate(["merge", "split"] if name == "default" else [], start=5):
        server.probe(f"plant_{fault}_fault")
        measure(f"broken {fault}", continued(seed))
        server.probe("remove_fault")
    server.probe("replay_graphs")

    if name in BASELINES:
        draw = random.Random(0)
        lengths = [round(2 ** draw.uniform(0, 12.9)) for _ in range(200)]
        server.answer(random_prompts(lengths, seed=7), 4, "random")
    if name == "deterministic":
        found.together, found.alone, found.cached = server.answer_three_ways(PROMPTS)
        print(f"{name}: answers agree: {found.together == found.alone}, {found.alone == found.cached}", flush=True)

    server.probe("start_kernel_trace")
    server.answer([PROMPTS[0], PROMPTS[-1]], 8, "trace")
    found.kernels = server.probe("stop_kernel_trace")
    found.builds_at_end = server.our_builds()
    found.log = server.log_path.read_text()
    server.stop()
    print(
        f"{name}: {len(found.builds_at_end) - len(found.builds_when_ready)} builds after ready, attention kernels:",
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
                folder, arguments = tmp_path_factory.mktemp(name, numbered=False), server_arguments(model)[name]
                servers[name] = Server(model, folder, [*SMALL, *arguments], SHORT_CHUNKS, cold=name == "default")
            model.load_reference(device)
            surveys = {name: pool.submit(survey, name, server) for name, server in servers.items()}
            yield lambda name: surveys[name].result()
        finally:
            for server in servers.values():
                server.stop()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", BASELINES)
def test_error_is_near_the_stock_backends(surveyed, name, case):
    ours, stock = surveyed(name).errors[case], surveyed(BASELINES[name]).errors[case]
    print(f"{name}, {case}: {ours:.4f} against {stock:.4f}, ratio {ours / stock:.2f}")
    assert ours <= ALLOWED_RATIO * stock


@pytest.mark.parametrize("fault", ["merge", "split"])
@pytest.mark.parametrize("name", ["default"])
def test_a_planted_fault_fails_that_check(surveyed, name, fault):
    broken, stock = surveyed(name).errors[f"broken {fault}"], surveyed("stock").errors["prefix in chunks"]
    print(f"{name}, broken {fault}: ratio {broken / stock:.1f}")
    assert broken > ALLOWED_RATIO * stock


@pytest.mark.parametrize("name", [*ALL_OURS, "our-prefill"])
def test_each_case_took_the_path_that_it_names(surveyed, name):
    counts = surveyed(name).counts
    assert counts["fresh"]["decode graph"]
    assert counts["prefix hit"]["cached"] > 0.9 * sum(map(len, PROMPTS))
    assert most_chunks(counts["prefix in chunks"]) >= 3
    assert counts["prefix in one shot"]["cached"] and counts["prefix in one shot"]["EXTEND MHA_ONE_SHOT"]


@pytest.mark.parametrize("name", ["default"])
def test_default_settings_replay_prefill_graphs(surveyed, name):
    assert surveyed(name).counts["fresh"]["prefill graph"]


@pytest.mark.parametrize("name", ["own-draft"])
def test_most_drafts_are_accepted(surveyed, name):
    for case, counts in surveyed(name).counts.items():
        accepted, drafted = counts["accepted"], counts["drafted"]
        print(f"{name}, {case}: {accepted} of {drafted} drafts accepted")
        assert accepted >= drafted / 2 > 300


@pytest.mark.parametrize("name", ["own-draft", "mtp-page64"])
def test_drafting_runs_in_graphs(surveyed, name):
    counts = surveyed(name).counts["fresh"]
    assert counts["draft graph"] and counts["draft extend graph"] and counts["drafted"] > 1000


@pytest.mark.parametrize("name", ALL_OURS)
def test_a_profile_shows_our_kernels_and_no_stock_attention(surveyed, name):
    kernels = surveyed(name).kernels
    for operation in ("decode", "prefill"):
        assert any(re.match(f"atom_{operation}", kernel) for kernel in kernels)
    assert not list(filter(STOCK_ATTENTION.search, kernels))


@pytest.mark.parametrize("name", ["stock", "stock-fp8"])
def test_a_stock_server_runs_nothing_of_ours(surveyed, name):
    found = surveyed(name)
    assert any(map(STOCK_ATTENTION.search, found.kernels))
    assert not [kernel for kernel in found.kernels if kernel.startswith("atom_")]
    assert not found.builds_at_end


@pytest.mark.parametrize(("name", "ours"), [("our-decode", "atom_decode_hopper"), ("our-prefill", "atom_prefill")])
def test_one_phase_can_be_ours_and_the_other_stock(surveyed, name, ours):
    kernels = surveyed(name).kernels
    assert any(kernel.startswith(ours) for kernel in kernels) and any(map(STOCK_ATTENTION.search, kernels))


@pytest.mark.parametrize("name", BASELINES)
def test_nothing_of_ours_compiles_after_ready(surveyed, name):
    found = surveyed(name)
    assert "built kernel" in found.log
    assert any(build.endswith(".cubin") for build in found.builds_when_ready) == (name == "default")  # the cold one
    assert found.builds_at_end == found.builds_when_ready


@pytest.mark.parametrize("name", ["deterministic"])
def test_deterministic_answers_do_not_depend_on_neighbours_or_the_cache(surveyed, name):
    found = surveyed(name)
    assert found.together == found.alone == found.cached
