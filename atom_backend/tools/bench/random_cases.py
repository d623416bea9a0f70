"""Shapes drawn from a seed, which show whether the kernels are fast only where they were tuned."""

import random
from collections.abc import Callable, Sequence

from atom_backend.serving.plans import rounding_pays
from atom_backend.tools.bench.decode import DECODE, FP8_QUERIES
from atom_backend.tools.bench.decode_cases import parse_decode

RANDOM_CASES = 40


def _size(draw: random.Random, least: int, most: int) -> int:
    """Each doubling is as likely as the next."""
    return round(least * float((most / least) ** draw.random()))


def _heads(draw: random.Random) -> int:
    return draw.choice((8, 16, 16, 32, 64, 128))


def _decode(draw: random.Random) -> str:
    cache, requests = draw.choice(("bf16", "fp8")), _size(draw, 1, 256)
    length = _size(draw, 256, min(2**17, 2**20 // requests))
    return f"{cache} h{_heads(draw)} q{draw.randint(1, 4)} {requests}x{length}"


def _ragged(draw: random.Random) -> str:
    return f"bf16 h{_heads(draw)} q{draw.randint(1, 4)} seed{draw.randrange(100, 10**6)}"


def _extend(draw: random.Random) -> str:
    tokens = _size(draw, 8, 1024)
    return f"bf16 h16 q{tokens} {_size(draw, 1, min(16, 2048 // tokens))}x{tokens + _size(draw, 512, 16384)}"


def _prefill(draw: random.Random) -> str:
    heads, causal = _heads(draw), draw.random() < 0.5
    most_tokens = min(8192, 2**18 // heads)
    tokens = _size(draw, 128, most_tokens)
    requests = _size(draw, 1, min(16, most_tokens // tokens))
    keys = tokens if causal else _size(draw, 128, 2**20 // (heads * requests))
    return f"h{heads} {requests}x q{tokens} kv{keys} causal={causal}"


def _merge(draw: random.Random) -> str:
    return f"t{_size(draw, 16, 8192)} h{_heads(draw)} d128"


def _topk(draw: random.Random) -> str:
    rows = _size(draw, 1, 1024)
    return f"{rows}x{_size(draw, 4096, min(2**18, 2**25 // rows))} k{draw.choice((512, 2048))}"


def _sparse(draw: random.Random, tokens: str) -> str:
    cache, picks = draw.choice((("v4 fp8", 640), ("v3.2 fp8", 2048), ("v3.2 bf16", 2048)))
    return f"{cache} h{_heads(draw)} {tokens} k{picks}"


def _v4_layer(draw: random.Random) -> str:
    layer = draw.choice(("window", "ratio128", "ratio4"))
    return f"h{_heads(draw)} q{_size(draw, 256, 4096)} kv{_size(draw, 4, 128)}k {layer}"


def _training(draw: random.Random) -> str:
    """Whole blocks of 128 tokens: at other lengths the peer's gradients hold NaN, in torch 2.11."""
    return f"h16 d{draw.choice((64, 128))} {_size(draw, 1, 4)}x{128 * _size(draw, 4, 32)}"


DRAWS: dict[str, Callable[[random.Random], str]] = {
    "decode": _decode,
    "prefill": _prefill,
    "sparse_decode": lambda draw: _sparse(draw, f"b{_size(draw, 1, 256)}"),
    "sparse_prefill": lambda draw: _sparse(draw, f"q{_size(draw, 256, 4096)} kv{_size(draw, 4, 128)}k"),
    "topk": _topk,
    "ragged": _ragged,
    "extend": _extend,
    "prefill_parts": _prefill,
    "merge": _merge,
    "v4_layers": _v4_layer,
    "training": _training,
}


def _as_served(op_name: str, name: str) -> str:
    """The operation that calls this case as vLLM's plugin does by default."""
    if op_name == DECODE.name:
        case = parse_decode(name)
        if case.kv_format == "fp8" and rounding_pays(case.heads * case.seqlen_q):
            return FP8_QUERIES.name
    return op_name


def random_cases(op_names: Sequence[str], seed: int) -> dict[str, list[str]]:
    """Their names by operation. The operations take turns."""
    draw = random.Random(seed)
    cases: dict[str, list[str]] = {}
    for number in range(RANDOM_CASES):
        op_name = op_names[number % len(op_names)]
        name = DRAWS[op_name](draw)
        cases.setdefault(_as_served(op_name, name), []).append(name)
    return cases
