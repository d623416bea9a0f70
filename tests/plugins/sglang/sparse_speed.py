"""Times a small DeepSeek V4 in SGLang on its own backend, with our top-k alone, and on atom.

python -m tests.plugins.sglang.sparse_speed
"""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import requests

from tests.helpers.servers import random_prompts
from tests.helpers.sparse_servers import small_model
from tests.plugins.sglang.servers import ATOM, FP8, Server
from tests.plugins.sglang.test_sparse_servers import DUMMY, EAGER_PREFILL, ENVIRONMENT

TOKENS_IN, TOKENS_OUT, CONCURRENCIES = 70_000, 200, (2, 4, 8)
# With fewer layers, the host would set the pace of decode.
LAYERS = {"num_hidden_layers": 31, "compress_ratios": [0, *[4, 128] * 15]}
ARGUMENTS = [
    *(*DUMMY, *FP8, *EAGER_PREFILL, "--disable-radix-cache", "--sleep-on-idle"),
    *("--context-length", "72000", "--max-total-tokens", "600064", "--swa-full-tokens-ratio", "0.10"),
    *("--chunked-prefill-size", "16384", "--max-running-requests", "8", "--cuda-graph-bs-decode", "2", "4", "8"),
]
CONTENDERS = {"dsv4": ([], "Timed"), "atom's top-k": (ATOM, "StockAttention"), "atom": (ATOM, "Timed")}


def token_times(server, body):
    with requests.post(
        f"{server.url}/generate", data=body, headers={"Content-Type": "application/json"}, stream=True, timeout=300
    ) as reply:
        reply.raise_for_status()
        return [time.perf_counter() for line in reply.iter_lines(chunk_size=None) if line.startswith(b"data: {")]


def measure(server, concurrency, tokens_out=TOKENS_OUT):
    """Sends the requests at once. A request's mean gap includes its waits for the others' prefills; the median not."""
    sampling = {"max_new_tokens": tokens_out, "temperature": 0, "ignore_eos": True}
    prompts = random_prompts([TOKENS_IN] * concurrency, seed=concurrency)
    bodies = [json.dumps({"input_ids": prompt, "sampling_params": sampling, "stream": True}) for prompt in prompts]
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        times = list(pool.map(lambda body: token_times(server, body), bodies))
    return {
        "first token ms": 1e3 * mean(request[0] - started for request in times),
        "mean gap ms": 1e3 * mean((request[-1] - request[0]) / (tokens_out - 1) for request in times),
        "median gap ms": 1e3 * median(later - earlier for request in times for earlier, later in pairwise(request)),
        "tokens/s": concurrency * (TOKENS_IN + tokens_out) / (max(request[-1] for request in times) - started),
    }


@contextmanager
def warm_servers(folder):
    model, servers = small_model(folder / "model", "v4", **LAYERS), {}

    def warm_up(server):
        server.wait_until_ready()
        for concurrency in CONCURRENCIES:
            measure(server, concurrency, tokens_out=8)
            server.probe("keep_busiest_graph")

    with ExitStack() as stack:
        for index, (name, (flags, probes)) in enumerate(CONTENDERS.items()):
            (folder / f"speed-{index}").mkdir()
            environment = ENVIRONMENT | {"PROBES": f"tests.plugins.sglang.sparse_probes:{probes}"}
            servers[name] = Server(model, folder / f"speed-{index}", [*flags, *ARGUMENTS], environment)
            stack.callback(servers[name].stop)
        with ThreadPoolExecutor() as pool:
            list(pool.map(warm_up, servers.values()))
        yield servers


def compare_steps(servers):
    for name, server in servers.items():
        for concurrency, step_ms in zip(CONCURRENCIES, server.probe("time_kept_graphs"), strict=True):
            print(f"{name}, {concurrency} requests: a decode step takes the GPU {step_ms:.3f} ms", flush=True)


def compare(servers, passes=2):
    """Every other pass goes backwards, so that no server always meets the warmer card."""
    for turn in range(passes):
        for concurrency in CONCURRENCIES:
            for name in reversed(servers) if turn % 2 else servers:
                figures = ", ".join(f"{key} {value:.3f}" for key, value in measure(servers[name], concurrency).items())
                print(f"{name}, {concurrency} requests: {figures}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, warm_servers(Path(temporary)) as started_servers:
        compare_steps(started_servers)
        compare(started_servers)
