import dataclasses

import pytest

from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.runner import OPS
from atom_backend.tools.bench.sparse import ours
from atom_backend.tools.bench.sparse_cases import parse_sparse


@pytest.mark.parametrize(
    ("op", "name", "nbytes", "flops"),
    [
        ("sparse_decode", "v4 fp8 h16 b4 k640", 1_626_112, 83_886_080),
        ("sparse_decode", "v3.2 fp8 h128 b32 k2048", 51_904_512, 18_253_611_008),
        ("sparse_decode", "v3.2 bf16 h64 b256 k2048", 639_631_360, 73_014_444_032),
        ("sparse_prefill", "v4 bf16 h16 q4096 kv32k k640", 167_772_160, 85_899_345_920),
    ],
)
def test_standard_cases_keep_their_names_and_sizes(op, name, nbytes, flops):
    assert name in OPS[op].standard_cases
    case = OPS[op].parse(name)
    assert (case.nbytes, case.flops) == (nbytes, flops)


@pytest.mark.parametrize("name", ["v4 fp8 h2 b2 k150", "v3.2 fp8 h2 q2 kv1k k20", "v3.2 bf16 h2 b1 k20"])
def test_only_the_last_copy_passes_the_judge(device, name):
    inputs = dataclasses.replace(parse_sparse(name), slots=1024).build(RandomPool(device), copies=2)
    contender = ours(inputs)
    assert [inputs.judge(contender.call(copy), contender.slack).passed for copy in (0, 1)] == [False, True]
