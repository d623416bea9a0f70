"""What is asked of a sparse server in either engine.

The weights are random, and top-k turns the smallest difference into other keys, so two servers' answers say little.
Instead the engine's own kernels run beside ours, in the graphs too, on the same queries, caches and scores.
"""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.helpers.servers import random_prompts, write_tokenizer
from tests.helpers.sparse_models import write_config

LONG_PROMPTS = random_prompts([40, 700, 2500, 8000, 9001, 12000], seed=0)
SHORT_PROMPTS = random_prompts([1, 5, 300, 900], seed=1)
NEW_TOKENS = 40
# Relative errors of one head's output. Both kernels round their weights and their outputs to bfloat16.
ALLOWED_MEAN, ALLOWED_WORST = 0.01, 0.05
STOCK_KERNELS = re.compile(r"flash::|flash_fwd|sparse_fwd::|(cooperative|persistent)_?topk|topKPerRow|topk_main", re.I)
SCORERS = re.compile(r"atom_indexer|mqa_logits(?!_metadata)")


def small_model(folder, name, **changes):
    write_tokenizer(folder)
    write_config(folder, name, **changes)
    return SimpleNamespace(folder=folder)


def survey(name, server, faults):
    """With `faults` of None, the server runs no stock kernel beside ours."""
    found = SimpleNamespace(ready_seconds=server.wait_until_ready(), builds_when_ready=server.our_builds(), faults={})
    print(f"\n{name}: ready in {found.ready_seconds:.0f} s", flush=True)
    if faults is not None:
        server.probe("take_agreement")  # of the engine's dummy batches
    found.answers = server.answer(LONG_PROMPTS, NEW_TOKENS, "first")
    found.answers += server.answer(SHORT_PROMPTS, NEW_TOKENS, "first")
    found.answers += server.answer([SHORT_PROMPTS[-1] * 2], NEW_TOKENS, "first")  # after a cached prefix
    if faults is not None:
        found.agreement = server.probe("take_agreement")
        for part, figures in found.agreement.items():
            print(f"{name}, {part}: {figures['rows']} rows, mean {figures['mean']:.4f}, worst {figures['worst']:.4f}")
    for fault in faults or ():
        server.probe(f"plant_{fault}_fault")
        server.answer([LONG_PROMPTS[2]], 1, fault)
        server.probe("remove_fault")
        found.faults[fault] = attention_figures(server.probe("take_agreement"), "eager")
        print(f"{name}, wrong {fault}: means", [round(figures["mean"], 3) for figures in found.faults[fault]])
    if name.endswith("invariant"):
        found.together, found.alone, found.cached = server.answer_three_ways(LONG_PROMPTS + SHORT_PROMPTS)
        for other in found.together, found.cached:
            print(f"{name}: equal to the answers alone:", [a == b for a, b in zip(other, found.alone, strict=True)])
    server.probe("start_kernel_trace")
    server.answer([LONG_PROMPTS[2]], 8, "trace")
    kernels = server.probe("stop_kernel_trace")
    found.kernels = kernels["kernels"] if isinstance(kernels, dict) else kernels
    found.builds_at_end, found.log = server.our_builds(), server.log_path.read_text()
    server.stop()
    attention = {kernel[:50] for kernel in found.kernels if "atom_" in kernel or STOCK_KERNELS.search(kernel)}
    print(
        f"{name}: {len(found.builds_at_end) - len(found.builds_when_ready)} builds after ready;", attention, flush=True
    )
    return found


@contextmanager
def surveying(request, table, start):
    """Starts together, each by `start(name)`, the servers of the table that a module's selected tests name."""
    tests = [test for test in request.session.items if test.path == request.path]
    names = {value for test in tests for value in test.callspec.params.values()} & table.keys()
    servers, surveys = [], {}
    with ThreadPoolExecutor(len(names)) as pool:
        try:
            for name in sorted(names):
                model, _, layers = table[name]
                servers.append(start(name))
                faults = ["scale", "sink"] if model == "v4" else ["scale"]
                surveys[name] = pool.submit(survey, name, servers[-1], faults if layers else None)
            yield lambda name: surveys[name].result()
        finally:
            for server in servers:
                server.stop()


def attention_figures(agreement, mode):
    return [figures for part, figures in agreement.items() if part.startswith("attention") and part.endswith(mode)]


class SparseServerTests:
    """An engine's subclass sets `servers`, and its module has a fixture `surveyed`."""

    def pytest_generate_tests(self, metafunc):
        """`name` is each server in turn, and `compared` each that runs stock kernels beside ours."""
        if "name" in metafunc.fixturenames:
            metafunc.parametrize("name", list(self.servers))
        elif "compared" in metafunc.fixturenames:
            metafunc.parametrize("compared", [name for name, (_, _, layers) in self.servers.items() if layers])

    @pytest.mark.parametrize("mode", ["eager", "graph"])
    def test_each_layers_output_agrees_with_the_engines_kernel(self, surveyed, compared, mode):
        layers = attention_figures(surveyed(compared).agreement, mode)
        assert len(layers) == self.servers[compared][2]
        for layer in layers:
            assert layer["rows"] > 1000 and layer["mean"] < ALLOWED_MEAN and layer["worst"] < ALLOWED_WORST

    @pytest.mark.parametrize("mode", ["eager", "graph"])
    def test_the_picked_scores_are_those_of_the_engines_top_k(self, surveyed, compared, mode):
        picks = surveyed(compared).agreement[f"picks {mode}"]
        assert picks["rows"] > 100 and picks["worst"] == 0

    def test_a_planted_fault_fails_that_comparison(self, surveyed, compared):
        for layers in surveyed(compared).faults.values():
            assert layers and all(layer["mean"] > 3 * ALLOWED_MEAN for layer in layers)

    def test_our_kernels_answer_and_none_compiles_after_ready(self, surveyed, name):
        found = surveyed(name)
        assert all(len(tokens) == NEW_TOKENS and all(map(math.isfinite, scores)) for tokens, scores in found.answers)
        assert re.search(r"atom's kernels: \w+ top-k, \w+ sparse attention", found.log)
        assert all(any(re.match(f"atom_.*{op}", kernel) for kernel in found.kernels) for op in ("topk", "sparse"))
        scorers = {"atom" if "atom_indexer" in each else "DeepGEMM" for each in found.kernels if SCORERS.search(each)}
        assert scorers == {"DeepGEMM" if self.servers[name][2] else "atom"}
        assert found.builds_when_ready and found.builds_at_end == found.builds_when_ready

    def test_stock_attention_and_top_k_run_only_where_the_tests_add_them(self, surveyed, name):
        assert any(map(STOCK_KERNELS.search, surveyed(name).kernels)) == bool(self.servers[name][2])
