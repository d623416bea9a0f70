"""What a case says: a model, a server, a task and the figure to reach."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from atom_backend.serving.models import FAMILIES
from atom_backend.tools.accuracy.flags import split_words

RANDOM = "random:"
DENSE_MODELS = ("v3", "v3-tiny", "kimi")
RANDOM_MODELS = (*DENSE_MODELS, *(name for family in FAMILIES for name in family.random_models))
SHARDED_PROMPT_TOKENS = 8192
_OUR_FLAGS = ("--host", "--port", "--model", "--model-path", "--served-model-name", "--profiler-config")


def _lower(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _split_flags(value: Any) -> list[str]:
    """Text that starts with a dash, after any lines of comments, is split. Other items stay whole. Lists nest."""
    if isinstance(value, list | tuple):
        return [word for item in value for word in _split_flags(item)]
    if not isinstance(value, str):
        raise ValueError("must be text or a list of text; put JSON in single quotes")
    if "\0" in value:
        raise ValueError("holds a NUL character")
    if re.match(r"\s*(-|(#.*\n\s*)+(-|\Z))", value):
        return split_words(value)
    return [value] if value else []


def _check_flags(value: Any) -> list[str]:
    words = split_words(value) if isinstance(value, str) and re.match(r"\s*#[^\0]*\Z", value) else _split_flags(value)
    if words and not words[0].startswith("-"):
        raise ValueError(f"starts with {words[0]!r}; give only the server's flags")
    for word in words:
        if (flag := word.partition("=")[0].replace("_", "-")) in _OUR_FLAGS:
            raise ValueError(f"holds {flag}, which atom-backend sets itself")
    return words


def _from_the_case_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    try:
        return (folder / path.expanduser()).absolute()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is no user's home folder here") from None


Level = Literal["pr", "main", "nightly"]
LEVELS: tuple[Level, ...] = get_args(Level)
EngineName = Literal["vllm", "sglang"]
Flags = Annotated[tuple[str, ...], BeforeValidator(_check_flags)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=1)]
TokenCount = Annotated[int, Field(ge=1, le=1_000_000)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _match_names(cls, fields: Any) -> Any:
        """In any letter case, and with dashes or spaces for underscores. A field left empty is absent."""
        if not isinstance(fields, dict):
            return fields
        named = {}
        for name, value in fields.items():
            key = re.sub(r"[-\s]", "_", str(name).strip().lower())
            if key in named:
                raise ValueError(f"{key} is given twice")
            named[key] = value
        return {key: value for key, value in named.items() if value not in (None, "", "~", "null")}


class Baseline(Section):
    value: float
    source: Text


class Parity(Section):
    stock_args: Flags | None = None  # by default, the case's own
    prompt_lengths: Annotated[tuple[TokenCount, ...], Field(min_length=1)] = (
        *(5, 17, 63, 64, 65, 129, 300, 700),
        *(1000, 1500, 2049, 2100, 3000, 4200, 6500, 8000),
    )
    new_tokens: TokenCount = 128
    random_requests: Annotated[int, Field(ge=0, le=1_000_000)] = 200
    prefix_reuse: bool = True
    prefix_groups: Annotated[int, Field(ge=0)] = 2
    requests_per_prefix: Annotated[int, Field(ge=2, le=1024)] = 12
    sharded_prefill: bool = False
    only_our_kernels: bool = True
    min_draft_acceptance: Annotated[float, Field(ge=0, le=1)] | None = None


class LmEval(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "gsm8k"
    metric: Text = "exact_match,flexible-extract"
    fewshot: Annotated[int, Field(ge=0)] | None = None
    limit: Count | None = None
    concurrency: Count = 32
    chat: bool = False
    needs_tokenizer: bool = False  # as the tasks that score given answers do
    max_new_tokens: Count | None = None
    data_file: Path | None = None

    @field_validator("data_file")
    @classmethod
    def _beside_the_case_file(cls, path: Path, info: ValidationInfo) -> Path:
        path = _from_the_case_file(path, info)
        if path.suffix.lower() not in (".jsonl", ".json", ".csv", ".parquet"):
            raise ValueError("must be a .jsonl, .json, .csv or .parquet file")
        if not os.path.isfile(path):  # noqa: PTH113  Path's raises for a name that is too long
            raise ValueError(f"there is no file {path}")
        return path


class Case(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]  # it names a folder
    level: Annotated[Level, BeforeValidator(_lower)]
    engine: Annotated[EngineName, BeforeValidator(_lower)]
    model: Text
    task: Annotated[Literal["parity", "lm-eval"], BeforeValidator(_lower)]
    threshold: Annotated[float, Field(ge=0)]
    baseline: Baseline | None = None
    args: Flags = ()
    ranks: Annotated[int, Field(ge=1, le=64)] = 1
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]] = {}
    start_timeout_s: Annotated[float, Field(gt=0)] = 1800
    parity: Parity = Parity()
    lm_eval: LmEval = LmEval()

    @field_validator("model")
    @classmethod
    def _known_model(cls, model: str, info: ValidationInfo) -> str:
        if model.lower().startswith(RANDOM):
            name = model[len(RANDOM) :].strip().lower()
            if name not in RANDOM_MODELS:
                raise ValueError(f"the random models are {', '.join(RANDOM_MODELS)}")
            return RANDOM + name
        if model.startswith("-"):
            raise ValueError("must be a model's name or folder, not a flag")
        if model.startswith((".", "~")):
            return str(_from_the_case_file(Path(model), info))
        return model

    @model_validator(mode="after")
    def _fits_its_task(self) -> Self:
        unused = "lm_eval" if self.task == "parity" else "parity"
        if unused in self.model_fields_set:
            raise ValueError(f"{unused} does not apply to the task {self.task}")
        if self.task == "parity" and not self.random_model:
            raise ValueError(f"model must be a random one for the task parity, such as {RANDOM}v3")
        if self.task == "parity" and self.threshold < 1:
            raise ValueError("threshold is the largest ratio of our error to the stock backend's, so at least 1")
        if self.task == "lm-eval" and self.threshold > 1 and self.lm_eval.metric.startswith(("exact_match", "acc")):
            raise ValueError(f"threshold is {self.threshold:g}, but accuracy is a fraction between 0 and 1")
        return self

    @model_validator(mode="after")
    def _can_show_sharding(self) -> Self:
        if not self.parity.sharded_prefill:
            return self
        needs = {
            "ranks of 2 or more": self.ranks > 1,
            "a sparse model": self.random_model not in DENSE_MODELS,
            "prefix_reuse": self.parity.prefix_reuse,
            f"a prompt of {SHARDED_PROMPT_TOKENS} tokens": max(self.parity.prompt_lengths) >= SHARDED_PROMPT_TOKENS,
        }
        if lacking := [need for need, met in needs.items() if not met]:
            raise ValueError(f"parity.sharded_prefill needs {' and '.join(lacking)}")
        return self

    @property
    def random_model(self) -> str | None:
        return self.model.removeprefix(RANDOM) if self.model.startswith(RANDOM) else None
