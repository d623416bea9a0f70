"""Runs an engine's benchmark client on job after job, so that it is imported once, while the servers start.

The client sends, times and sums up the requests. Only its data set is replaced, by the job's token ids: both servers
then get the very same prompts, and neither the client nor a server spends time in a tokenizer.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

Job = SimpleNamespace  # url, api_key, model, salt, prompts, output_tokens, concurrency
Run = Callable[[Job], dict[str, Any]]


class _Words:
    """Both clients want a tokenizer, but only to count again the tokens that the server has counted."""

    def __call__(self, text: str, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(input_ids=self.encode(text))

    def encode(self, text: str, **_: Any) -> list[str]:
        return text.split()


def _flags(job: Job) -> list[str]:
    return [
        *(f"--base-url={job.url}", f"--model={job.model}", f"--num-prompts={len(job.prompts)}"),
        *(f"--max-concurrency={job.concurrency}", "--ready-check-timeout-sec=0", "--temperature=0"),
    ]


def _vllm(folder: Path) -> Run:
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.get_tokenizer = lambda *_, **__: _Words()
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)

    def run(job: Job) -> dict[str, Any]:
        serve.get_samples = lambda *_: [
            serve.SampleRequest(prompt=prompt, prompt_len=len(prompt), expected_output_len=length)
            for prompt, length in zip(job.prompts, job.output_tokens, strict=True)
        ]
        flags = ["--dataset-name=custom", "--ignore-eos", "--save-detailed"]
        flags += ["--extra-body", json.dumps({"cache_salt": job.salt})]
        return dict(serve.main(parser.parse_args([*_flags(job), *flags])))

    return run


def _sglang(folder: Path) -> Run:
    # A data set that we never use, and the only part of the client that imports Hugging Face's large `datasets`.
    sys.modules["sglang.benchmark.datasets.mmmu"] = Mock()
    names = "sglang.benchmark.server_traffic", "sglang.benchmark.serving"  # since 1.0, and before
    client: Any = import_module(next(filter(find_spec, names)))
    client.get_tokenizer = lambda *_: _Words()
    client.has_chat_template = client.check_chat_template = lambda _: True

    def run(job: Job) -> dict[str, Any]:
        client.get_dataset = lambda *_: [
            client.DatasetRow(prompt=prompt, prompt_len=len(prompt), output_len=length)
            for prompt, length in zip(job.prompts, job.output_tokens, strict=True)
        ]
        result = folder / "sglang.jsonl"
        result.unlink(missing_ok=True)
        sys.argv[1:] = [
            *(*_flags(job), "--backend=sglang", "--tokenizer=none", "--warmup-requests=0", "--output-details"),
            *(f"--output-file={result}", "--extra-request-body", json.dumps({"extra_key": job.salt})),
        ]
        client.cli_main()
        return dict(json.loads(result.read_bytes()))

    return run


def main(engine: str, folder: Path) -> None:
    parent, run = os.getppid(), {"vllm": _vllm, "sglang": _sglang}[engine](folder)
    for number in itertools.count():
        while not (path := folder / f"job-{number}.json").exists():
            if os.getppid() != parent:
                return
            time.sleep(0.02)
        job = Job(**json.loads(path.read_bytes()))
        path.unlink()
        job.prompts = [job.shared + own for own in job.own]
        os.environ["OPENAI_API_KEY"] = job.api_key or ""  # where both clients look
        result = run(job)
        kept = {name: value for name, value in result.items() if name == "errors" or isinstance(value, int | float)}
        (folder / "unfinished-result").write_text(json.dumps(kept))
        (folder / "unfinished-result").rename(folder / f"result-{number}.json")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
