"""Compares `--attention-backend atom` with vLLM's default backend, end to end, with `vllm bench serve`.

Starts one server of each kind on loopback, gives both the same loads in turn, and prints their latencies.
Needs vLLM and a GPU with 40 GB free.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from atom_backend.tools.accuracy.models.files import VOCABULARY, write_tokenizer
from atom_backend.tools.accuracy.processes import interruptible, log_tail
from atom_backend.tools.accuracy.servers import NeverCameUp, start_server
from atom_backend.tools.bench.versions import ENGINES, LIBRARIES, installed_versions

BACKENDS = {"default": [], "atom": ["--attention-backend", "atom"]}
FIGURES = {"median_itl_ms": "median ITL", "mean_tpot_ms": "mean TPOT", "mean_ttft_ms": "mean TTFT"}
START_TIMEOUT_S = 900


@dataclass(frozen=True)
class Load:
    input_tokens: int
    output_tokens: int
    concurrency: int
    prompts: int


LOADS = (*(Load(70_000, 200, count, count) for count in (2, 4, 8)), Load(1000, 200, 64, 512))
WARM_UPS = (Load(20_000, 8, 2, 2), Load(1000, 8, 64, 64))


def write_model(folder: Path, layers: int) -> Path:
    """DeepSeek-V3's attention as one of 8 GPUs holds it, in a narrow dense model. vLLM makes up the weights."""
    from transformers import DeepseekV3Config

    write_tokenizer(folder)
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=1024,
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=512,
        max_position_embeddings=72 * 1024,
        moe_layer_freq=1,
        dtype=torch.bfloat16,
    ).save_pretrained(folder)
    return folder


@contextmanager
def serving(model: Path, layers: int, logs: Path) -> Iterator[dict[str, str]]:
    """Yields each backend's URL once both servers are ready."""
    tokens = max(load.concurrency * (load.input_tokens + load.output_tokens + 64) for load in LOADS)
    flags = ["--load-format", "dummy", "--no-enable-prefix-caching", "--max-num-seqs", "64"]
    flags += ["--kv-cache-memory-bytes", str(int(1.02 * tokens) * layers * 576 * 2), "--gpu-memory-utilization", "0.1"]
    with ExitStack() as stack:
        servers = {}
        for name, choice in BACKENDS.items():
            servers[name] = start_server("vllm", str(model), [*flags, *choice], {}, logs / f"{name}.log")
            stack.callback(servers[name].stop)
        for server in servers.values():
            server.wait_until_ready(START_TIMEOUT_S)
        yield {name: server.client.url for name, server in servers.items()}


def apply_load(url: str, model: Path, load: Load) -> dict[str, float]:
    """Runs `vllm bench serve` in this process, which spares importing vLLM for each load."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    options = {
        "--base-url": url,
        "--model": model,
        "--dataset-name": "random",
        "--random-input-len": load.input_tokens,
        "--random-output-len": load.output_tokens,
        "--max-concurrency": load.concurrency,
        "--num-prompts": load.prompts,
        "--temperature": 0,
        "--ready-check-timeout-sec": 0,
    }
    with redirect_stdout(sys.stderr):
        result = serve.main(
            parser.parse_args([*(f"{flag}={value}" for flag, value in options.items()), "--disable-tqdm"])
        )
    if result["completed"] != load.prompts or result["total_output_tokens"] != load.prompts * load.output_tokens:
        raise RuntimeError(f"{url} finished {result['completed']} requests of {load}")
    return {figure: float(result[figure]) for figure in FIGURES}


def warm_up(urls: Mapping[str, str], model: Path) -> None:
    for load in WARM_UPS:
        for url in urls.values():
            apply_load(url, model, load)


def compare(urls: Mapping[str, str], model: Path, loads: Sequence[Load]) -> Iterator[dict[str, Any]]:
    for turn, load in enumerate(loads):
        order = sorted(urls, reverse=turn % 2 == 1)  # so that neither always meets the warmer card
        yield asdict(load) | {name: apply_load(urls[name], model, load) for name in order}


def describe(row: Mapping[str, Any]) -> str:
    figures = (
        f"{title} {row['atom'][key]:.2f} against {row['default'][key]:.2f} ms "
        f"({row['atom'][key] / row['default'][key] - 1:+.1%})"
        for key, title in FIGURES.items()
    )
    return f"{row['input_tokens']} tokens in, concurrency {row['concurrency']}: {', '.join(figures)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, choices=range(1, 129), metavar="N", help="default: 24")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line for each load")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and torch finds none")
    machine = {"gpu": torch.cuda.get_device_name(), "versions": installed_versions(LIBRARIES + ENGINES)}
    if "vllm" not in machine["versions"]:
        parser.error("this needs vLLM, which is not installed")
    with interruptible(), tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model"), options.layers)
        try:
            with serving(model, options.layers, Path(folder)) as urls:
                warm_up(urls, model)
                for row in compare(urls, model, LOADS):
                    print(describe(row), flush=True)
                    if options.json:
                        print(json.dumps(row | {"layers": options.layers} | machine), file=options.json, flush=True)
        except NeverCameUp as error:
            sys.exit(f"{error}\n{log_tail(error.log_path) if error.log_path else ''}")


if __name__ == "__main__":
    main()
