import pytest

from atom_backend.tools.bench import indexer_cases
from atom_backend.tools.bench.indexer import INDEXER, ours
from atom_backend.tools.bench.inputs import RandomPool


@pytest.fixture
def build(device, monkeypatch):
    monkeypatch.setattr(indexer_cases, "CONTEXT_TOKENS", 512)
    return lambda name: INDEXER.parse(name).build(RandomPool(device), copies=2)


def test_standard_cases_keep_their_names_and_sizes():
    cases = {name: INDEXER.parse(name) for name in INDEXER.standard_cases}
    assert len(cases) == 19
    assert cases["prefill h64 q8192 kv8k k2048"].flops == 256 * 64 * 8192 * 8193 / 2
    assert cases["prefill h64 q8192 kv128k k512 ratio4"].lengths[-5:] == [32767] * 4 + [32768]
    assert cases["decode h64 q4 16x70k k2048"].nbytes == 16 * 70_000 * 132 + 64 * (64 * 132 + 8192)


def test_only_prefill_cases_have_short_graphs():
    calls = {(name.split()[0], INDEXER.least_calls_for(INDEXER.parse(name))) for name in INDEXER.standard_cases}
    assert calls == {("prefill", 2), ("decode", 16)}


@pytest.mark.parametrize("name", ["prefill h8 q2 2x9 k4", "decode h8 q2 kv9 k4", "prefill h8 q10 kv9 k4"])
def test_bad_names_are_refused(name):
    with pytest.raises(ValueError, match=r"expected|cannot hold"):
        INDEXER.parse(name)


@pytest.mark.parametrize("name", ["prefill h16 q2 kv500 k20 ratio4", "decode h16 q1 2x200 k40 zeros"])
def test_only_the_last_copy_passes_the_judge(build, name):
    inputs = build(name)
    contender = ours(inputs)
    contender.after_capture()
    assert [inputs.judge(contender.call(copy), contender.slack).passed for copy in (0, 1)] == [False, True]


@pytest.mark.parametrize(("distribution", "want"), [("ascending", [197, 198, 199]), ("equal", [0, 1, 2])])
def test_the_scores_are_as_the_name_says(build, distribution, want):
    inputs = build(f"decode h16 q1 1x200 k3 {distribution}")
    contender = ours(inputs)
    contender.after_capture()
    (picks,) = contender.call(1)
    assert picks.tolist() == [want] and inputs.judge([picks], contender.slack).passed
