import itertools

import pytest
import torch

import atom_backend
from atom_backend.tools.bench import decode, timing
from atom_backend.tools.bench.decode_cases import parse_decode, ragged_lengths
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.random_cases import DRAWS
from atom_backend.tools.bench.runner import OPS, CannotRun, select


@pytest.mark.parametrize(
    ("op", "name", "nbytes", "flops"),
    [
        ("decode", "bf16 h16 q1 1x70k", 80_674_816, 2_437_120_000),
        ("decode", "bf16 h16 q4 128k+63x1k", 234_225_664, 27_224_440_832),
        ("decode", "fp8 h128 q1 128x8k", 639_631_360, 292_057_776_128),
        ("decode_page1", "bf16 h16 q1 32x4k", 152_109_056, 4_563_402_752),
        ("extend", "bf16 h16 q2048 1x8k", 80_740_352, 511_136_759_808),
        ("prefill", "h16 16x q512 kv512 causal=True", 167_772_160, 21_474_836_480),
        ("prefill", "h16 4x q128 kv32768 causal=False", 1_347_420_160, 171_798_691_840),
        ("merge", "t2048 h12 d128", 19_169_280, 0),
    ],
)
def test_standard_cases_keep_their_names_and_sizes(op, name, nbytes, flops):
    assert name in OPS[op].standard_cases
    case = OPS[op].parse(name)
    assert (case.nbytes, case.flops) == (nbytes, flops)


def test_selection():
    counts = {op: len(names) for op, names in select([], [], "").items()}
    assert counts.items() >= {"decode": 42, "decode_page1": 7, "ragged": 20, "extend": 4, "prefill": 4}.items()
    filtered = select(["decode", "ragged", "merge"], [], "bf16 h16")
    assert {op: len(names) for op, names in filtered.items()} == {"decode": 14, "ragged": 20}
    assert select(["merge"], [" t5  h3 d64"], "") == {"merge": ["t5 h3 d64"]}


def test_a_seed_draws_forty_valid_shapes():
    draws = [select([], [], "", seed) for seed in (0, *range(30))]
    assert draws[0] == draws[1] != draws[2]
    assert all(sum(map(len, each.values())) == 40 for each in draws)
    assert all({name.removesuffix("_fp8q") for name in each} == DRAWS.keys() for each in draws)
    assert [len(names) for names in select(["merge", "topk"], [], "", 0).values()] == [20, 20]
    with pytest.raises(CannotRun, match="only these operations: decode"):
        select(["invariant"], [], "", 0)


def test_random_shapes_round_their_queries_where_vllm_does():
    drawn = select(["decode"], [], "", 0)
    assert drawn.keys() == {"decode", "decode_fp8q"}
    for op_name, names in drawn.items():
        for case in map(parse_decode, names):
            assert (op_name == "decode_fp8q") == (case.kv_format == "fp8" and case.heads * case.seqlen_q > 32)


@pytest.mark.parametrize(("tokens", "context"), [(1024, 1), (9, 4)])
@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_a_v4_layer_picks_its_window_and_distinct_compressed_keys(tokens, context, ratio):
    case = OPS["v4_layers"].parse(f"h8 q{tokens} kv{context}k {f'ratio{ratio}' if ratio else 'window'}")
    inputs = case.build(RandomPool(torch.device("cpu")), 1)
    for token in 0, 5, tokens - 1:
        seen, slot = case.context - tokens + token + 1, case.slots - tokens + token
        window, *extra = (each[0, token][each[0, token] >= 0].tolist() for each in inputs.indices)
        assert window == list(range(slot + 1 - min(seen, 128), slot + 1))
        if ratio:
            assert len(set(extra[0]) & set(range(seen // ratio))) == len(extra[0]) == min(seen // ratio, 512)
            assert window[0] >= case.context // ratio


def test_lengths_and_page_sizes_come_from_the_name():
    case = parse_decode("fp16 h8 q2 2x3k+4k+2x17 page16")
    assert (case.lengths, case.page_size) == ((3000, 3000, 4096, 17, 17), 16)
    assert [OPS[op].parse("bf16 h16 q1 1x4k").page_size for op in ("decode", "decode_page1")] == [64, 1]


def test_ragged_batches_are_fixed_and_varied():
    cases = [parse_decode(name) for name in OPS["ragged"].standard_cases]
    assert sorted(case.seqlen_q for case in cases) == [1] * 10 + [4] * 10
    assert len({case.lengths for case in cases}) == 20
    sizes, lengths = [len(case.lengths) for case in cases], [length for case in cases for length in case.lengths]
    assert min(sizes) <= 4 and max(sizes) >= 128
    assert min(lengths) < 100 and max(lengths) > 100_000
    assert all(sum(case.lengths) <= 2**20 for case in cases)
    assert ragged_lengths(14) == (16179, 1243, 8573)  # pinned, so that stored results stay comparable


def test_a_graph_overflows_the_cache_and_ends_on_the_last_copy():
    copies = [timing.copies_for(nbytes) for nbytes in (1e3, 4_753_408, 60e6, 1e9)]
    assert copies == [1024, 32, 3, 1]
    assert [timing.calls_for(count) for count in copies] == [1024, 32, 18, 16]


def test_the_pool_gives_aligned_separate_views_and_reuses_them(device):
    pool = RandomPool(device)
    start = pool.normal(10_000, dtype=torch.float16).data_ptr()
    pool.rewind()
    views = [pool.normal(count, 3, dtype=torch.float16) for count in (7, 1000, 1)]
    assert views[0].data_ptr() == start
    for view, following in itertools.pairwise(views):
        assert view.data_ptr() + view.nbytes <= following.data_ptr() and following.data_ptr() % 16 == 0
    assert float(views[1].std()) == pytest.approx(1, abs=0.1)


def test_each_copy_of_a_decode_case_has_pages_of_its_own(device):
    inputs = parse_decode("fp8 h2 q1 9+4+1 page4").build(RandomPool(device), copies=3)
    used = [table[request, :pages] for table in inputs.tables for request, pages in enumerate((3, 1, 1))]
    assert sorted(torch.cat(used).tolist()) == list(range(len(inputs.cache))) == list(range(15))
    assert torch.equal(inputs.q, inputs.q.to(inputs.cache.dtype).to(torch.bfloat16))


def test_our_decode_is_captured_at_dummy_lengths_with_a_servers_table(device, monkeypatch):
    seen = []

    def spy(q, cache, table, seq_lens, **_):
        seen.append((table.shape, seq_lens.tolist()))
        return q, q

    monkeypatch.setattr(atom_backend, "mla_decode", spy)
    contender = decode.ours(parse_decode("bf16 h4 q2 100+7").build(RandomPool(device), copies=1))
    contender.call(0)
    contender.after_capture()
    contender.call(0)
    assert seen == [((2, 2560), [2, 2]), ((2, 2560), [100, 7])]


def test_our_fp8_arithmetic_gets_more_slack_for_its_lse_than_for_its_output():
    inputs = parse_decode("fp8 h16 q1 70").build(RandomPool(torch.device("cpu")), 1)
    (out, lse), slack = inputs._reference, decode.ours(inputs, fp8_q=True).slack
    assert inputs.judge(((out * 1.08).bfloat16(), lse + 1.5e-2), slack).passed
    assert not inputs.judge(((out * 1.11).bfloat16(), lse), slack).passed
    assert not inputs.judge((out.bfloat16(), lse + 1.7e-2), slack).passed
