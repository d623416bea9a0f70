"""Asks a plugin's dry run about a command line, in this process, to spare each test the engine's import."""

import os
import shlex
from unittest import mock

from atom_backend.runtime.platforms import PLATFORMS
from atom_backend.serving.dry_run import Job
from atom_backend.tools.explain.report import as_data
from atom_backend.tools.launch_command import read_command

DENSE = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "index_topk": None}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "index_topk": None, "kv_lora_rank": None}
SECRET = "s3cr3t-0123456789abcdefghijklmnopqrstuvwxyz"


def ask_here(dry_run, command, processor, folder):
    flags = command.as_atom().flags(folder / "atom.yaml"), command.as_stock().flags(folder / "stock.yaml")
    with mock.patch.dict(os.environ, command.environment):
        return dry_run.run(Job(command.model, *flags, processor))


def explain_here(dry_run, line, folder, platform="sm_90"):
    """The JSON of `explain`, or the message about bad input."""
    command = read_command(shlex.split(line))
    findings = ask_here(dry_run, command, PLATFORMS[platform], folder)
    return findings.bad_input or as_data(findings, command.model, PLATFORMS[platform])


def checks(data):
    return {feature["name"]: feature["checked"] for feature in data["features"]}


def has_reasons(data, *parts):
    return not data["served"] and all(any(part in reason for reason in data["reasons"]) for part in parts)
