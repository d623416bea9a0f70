"""Takes a launch command as far as an engine goes without weights, and keeps all that the support check says of it.

Each plugin's `dry_run.py` runs this in a process of its own, in which the GPU is stood in for.
"""

import argparse
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import pydantic

from atom_backend import envs
from atom_backend.runtime.devices import Processor, building_for
from atom_backend.runtime.platforms import platform_name
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.engine import ContractError, Engine
from atom_backend.serving.support import DROP_ATOM, Support


@dataclass(frozen=True)
class Job:
    model: str
    with_atom: Sequence[str]  # the words after the model
    stock: Sequence[str]
    processor: Processor


@dataclass
class ServedModel:
    """The target or its draft, where atom is its backend."""

    serving: ServingConfig
    heads: int  # of the whole model
    ranks: int  # over which they are divided
    index_topk: int
    decode_heads: int | None = None  # on a rank, where context parallelism makes them more or fewer than its own
    tiers: dict[str, str] = field(default_factory=dict)  # by operation


@dataclass
class Findings:
    engine: str
    version: str
    is_tested_release: bool
    bad_input: str | None = None  # why the command starts no server, with atom or without
    reasons: list[str] = field(default_factory=list)
    models: list[ServedModel] = field(default_factory=list)  # the target first
    left_to_engine: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)  # keys of `checked.FEATURES`, or titles of what it lacks
    asked: list[ServingConfig] = field(default_factory=list)  # all that the support check was asked about


@dataclass(frozen=True)
class DryRun:
    engine: Engine
    support: Support
    configure: Callable[[str, Sequence[str]], object]  # the engine's parser and configuration, for a model and flags
    examine: Callable[[object, Findings], None]  # asks of that configuration what a server asks as it builds layers

    def run(self, job: Job) -> Findings:
        findings = Findings(self.engine.name, self.engine.version(), self.engine.is_tested)
        with building_for(job.processor), _noting_questions(findings.asked, job.processor):
            self._ask_engine(job, findings)
        refusals = [reason for serving in findings.asked for reason in self.support.reasons(serving)]
        findings.reasons = list(dict.fromkeys([*refusals, *findings.reasons]))
        findings.asked = []
        if not findings.reasons and not findings.models:
            findings.reasons.append("the command gives every MLA layer another backend; drop that choice")
        for model in findings.models:
            if model.heads % model.ranks:
                findings.bad_input = (
                    f"{model.ranks} ranks do not divide the {model.heads} heads of {model.serving.model}"
                )
            if not findings.reasons:
                model.tiers = self.support.kernels(model.serving, job.processor)
            model.serving = replace(model.serving, flags={})  # they hold the engine's objects, and its keys
        if envs.KERNELS.get() != "auto" and job.processor.is_hopper:
            findings.features.append("The portable kernels on Hopper")
        return findings

    def _ask_engine(self, job: Job, findings: Findings) -> None:
        try:
            with _as_a_new_launch():
                self._examine(self.configure(job.model, job.with_atom), findings)
        except Exception as error:
            try:
                with _as_a_new_launch():
                    self.configure(job.model, job.stock)
            except Exception as stock_error:
                findings.bad_input = f"{self.engine.name} rejects this command without atom too: {_text(stock_error)}"
            else:
                findings.reasons.append(f"{self.engine.name} stops with atom: {_text(error)}; {DROP_ATOM}")

    def _examine(self, configuration: object, findings: Findings) -> None:
        try:
            self.examine(configuration, findings)
        except ContractError as error:
            findings.reasons.append(str(error))
        except Exception as error:  # a refusal stands whatever else is amiss, but nothing is served on a guess
            if not any(map(self.support.reasons, findings.asked)):
                findings.bad_input = f"cannot tell the layers from the model's or the draft's config: {_text(error)}"

    def answer(self, folder: Path, job: Job) -> None:
        (folder / "unfinished").write_bytes(pickle.dumps(self.run(job)))
        (folder / "unfinished").rename(folder / "findings")


def read_job(folder: Path) -> Job:
    job: Job = pickle.loads((folder / "job").read_bytes())
    return job


@contextmanager
def _noting_questions(asked: list[ServingConfig], processor: Processor) -> Iterator[None]:
    """A server stops at the first refusal. Here it goes on, to meet the others."""

    def note(_support: Support, serving: ServingConfig, *_: object) -> None:
        gpu: dict[str, Any] = {"on_hopper": processor.is_hopper, "older_sm": processor.older_sm}
        asked.append(replace(serving, platform=platform_name(processor), **gpu))

    with mock.patch.multiple(Support, check=note, admit=note):
        yield


@contextmanager
def _as_a_new_launch() -> Iterator[None]:
    """The engines write to the environment, and their parsers print and exit."""

    def reject(_parser: argparse.ArgumentParser, message: str) -> NoReturn:
        lead, unknown, words = message.partition("unrecognized arguments: ")  # a misspelt flag's value may be a key
        flags = [word for word in words.split() if word.startswith("--")]
        raise ValueError(re.sub(r"(--[\w.-]+)=\S+", r"\1", lead + unknown + " ".join(flags)))

    with mock.patch.dict(os.environ), mock.patch.object(argparse.ArgumentParser, "error", reject):
        yield


def _text(error: Exception) -> str:
    """pydantic's own text quotes pieces of its input, in which a secret could no longer be recognised."""
    text = str(error) or type(error).__name__
    if isinstance(error, pydantic.ValidationError):
        text = "; ".join(" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
    return " ".join(re.sub(r"\[type=\w+, input_value=.*", "", text).split()).rstrip(".")
