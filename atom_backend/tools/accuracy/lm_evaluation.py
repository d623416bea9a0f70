"""The task `lm-eval`: runs lm-eval's OpenAI-compatible client against the server, and reads its score."""

import json
import os
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from atom_backend.tools.accuracy.cases import Case, LmEval
from atom_backend.tools.accuracy.clients import Client, RequestFailed
from atom_backend.tools.accuracy.processes import ProcessGroup, log_tail
from atom_backend.tools.accuracy.redaction import Secrets
from atom_backend.tools.accuracy.results import Check
from atom_backend.tools.accuracy.servers import Progress


class LmEvalFailed(RuntimeError):
    def __init__(self, reason: str, log_path: Path) -> None:
        super().__init__(reason)
        self.log_path = log_path


def program() -> list[str]:
    """From this environment or from PATH, so that lm-eval can be kept away from an engine's pinned packages."""
    if find_spec("lm_eval"):
        return [sys.executable, "-m", "lm_eval"]
    if found := shutil.which("lm-eval"):
        return [found]
    raise ModuleNotFoundError("lm-eval is neither in this environment nor on PATH; pip install 'lm-eval[api]'")


def _over_local_data(name: str, data_file: Path, folder: Path) -> list[str]:
    """A group of one task that overrides only its data. lm-eval keeps a question out of its own examples."""
    kind = data_file.suffix.lower().removeprefix(".").replace("jsonl", "json")
    task = {"task": name, "dataset_path": kind, "dataset_name": "default"}
    splits = {"test_split": "test", "fewshot_split": "test", "training_split": None, "validation_split": None}
    group = {
        "group": "local_data",
        "task": [task | splits | {"dataset_kwargs": {"data_files": {"test": str(data_file)}}}],
    }
    (folder / "local_data.yaml").write_text(yaml.safe_dump(group))
    return ["--include_path", str(folder), "--tasks", "local_data"]


def _arguments(settings: LmEval, client: Client, folder: Path) -> list[str]:
    model = {
        "model": next(client.model_names()),
        "base_url": f"{client.url}/v1/{'chat/completions' if settings.chat else 'completions'}",
        "num_concurrent": settings.concurrency,
        "tokenizer_backend": "huggingface" if settings.needs_tokenizer else "none",
        "tokenized_requests": settings.needs_tokenizer,
        "max_length": 1 << 20,  # a prompt that is too long is the server's to refuse, not lm-eval's to cut
        "timeout": 1800,
    }
    arguments = ["--model", "local-chat-completions", "--apply_chat_template"] if settings.chat else []
    arguments = arguments or ["--model", "local-completions"]
    arguments += ["--model_args", json.dumps(model), "--output_path", str(folder), "--log_samples"]
    generation = settings.max_new_tokens and f"max_gen_toks={settings.max_new_tokens}"
    for flag, value in {
        "--num_fewshot": settings.fewshot,
        "--limit": settings.limit,
        "--gen_kwargs": generation,
    }.items():
        if value is not None:
            arguments += [flag, str(value)]
    if settings.data_file:
        return arguments + _over_local_data(settings.name, settings.data_file, folder)
    return [*arguments, "--tasks", settings.name]


def evaluate(case: Case, client: Client, private: Path, public: Path, secrets: Secrets, progress: Progress) -> Check:
    """lm-eval writes to the folder `private`, and `public` gets copies without the secrets."""
    folder, log_path = private / "lm-eval", private / "lm-eval.log"
    folder.mkdir()
    unproxied = f"{urlsplit(client.url).hostname},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
    environment = case.env | {"no_proxy": unproxied, "OPENAI_API_KEY": client.api_key or ""}
    with secrets.copying_log(log_path, public / log_path.name):
        process = ProcessGroup([*program(), *_arguments(case.lm_eval, client, folder)], environment, log_path)
        try:
            while process.exit_status is None:
                progress(f"lm-eval, {process.age_s:.0f} s: {log_tail(log_path, 1, secrets.hide)[:120]}")
                time.sleep(0.5)
        finally:
            process.stop()
            secrets.copy_folder(folder, public / folder.name)
    if not client.is_healthy():
        raise RequestFailed(f"{client.url} stopped answering while lm-eval ran")
    reports = list(folder.rglob("results_*.json"))
    if process.exit_status or not reports:
        raise LmEvalFailed(f"lm-eval exited with status {process.exit_status} and gave no score", log_path)
    return judge(case, json.loads(reports[0].read_text(encoding="utf-8")))


def judge(case: Case, report: Any) -> Check:
    name, metric = case.lm_eval.name, case.lm_eval.metric.replace(", ", ",")
    results = report["results"]
    figures: dict[str, Any] = next((results[key] for key in results if key.rpartition("::")[2] == name), {})
    metric = metric if "," in metric else f"{metric},none"
    if not isinstance(figures.get(metric), int | float):
        offered = "; ".join(key for key in figures if "," in key and "_stderr" not in key)
        raise ValueError(f"lm_eval.metric is {metric!r}, but {name} gives: {offered or 'no figure of its own'}")
    samples = sum(counts["effective"] for counts in report["n-samples"].values())
    detail = f"{figures[metric]:.4f} over {samples} samples, at least {case.threshold:g}"
    if case.baseline:
        detail += f"; the baseline is {case.baseline.value:g}"
    return Check(f"{name} {metric}", figures[metric] >= case.threshold, detail, figures[metric])
