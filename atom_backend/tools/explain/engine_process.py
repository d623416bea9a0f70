"""Runs a plugin's dry run of a launch command, in a process with the command's variables and no GPU."""

import importlib.util
import pickle
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from atom_backend.runtime.devices import Processor
from atom_backend.serving.dry_run import Findings, Job
from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.processes import ProcessGroup, interruptible, log_tail
from atom_backend.tools.accuracy.redaction import Secrets
from atom_backend.tools.launch_command import BadCommand, LaunchCommand

TIMEOUT_S = 180
# These name files that only the serving host has, and bear on no layer.
_HOST_FILES = ("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--ssl-keyfile-password", "--enable-ssl-refresh")
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def secrets_of(command: LaunchCommand) -> Secrets:
    words = [word for option in command.options for word in option.words]
    for key, value in command.config.items():
        words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return Secrets([Case.model_construct(model=command.model, args=words, env=command.environment)])


def ask_engine(command: LaunchCommand, processor: Processor) -> Findings:
    """The result holds no secret, and nor does a BadCommand."""
    hide, command = secrets_of(command).hide, command.without(*_HOST_FILES)
    _check_first(command)
    with tempfile.TemporaryDirectory(prefix="atom-explain-") as name, interruptible():  # only we can read the job
        folder = Path(name)
        flags = command.as_atom().flags(folder / "atom.yaml"), command.as_stock().flags(folder / "stock.yaml")
        model = str(Path(command.model).expanduser()) if command.model.startswith("~/") else command.model
        (folder / "job").write_bytes(pickle.dumps(Job(model, *flags, processor)))
        program = [sys.executable, "-m", f"atom_{command.engine}.dry_run", name]
        process = ProcessGroup(program, {**command.environment, **_NO_GPU}, folder / "log")
        try:
            while process.exit_status is None and not (folder / "findings").exists():
                if process.age_s > TIMEOUT_S:
                    raise BadCommand(
                        f"{command.engine} gave no answer in {TIMEOUT_S} s; is the model's config in reach?"
                    )
                time.sleep(0.05)
        finally:
            process.stop()
        if not (folder / "findings").exists():
            raise BadCommand(f"{command.engine} stopped before it answered:\n{log_tail(process.log_path, 8, hide)}")
        findings: Findings = pickle.loads((folder / "findings").read_bytes())
        if findings.bad_input:  # vLLM only logs why it cannot import a model
            missing = re.findall(r"(?:ModuleNotFound|Import)Error: .*", log_tail(process.log_path, hide=hide))
            raise BadCommand("\n".join([hide(findings.bad_input)[:1000], *missing[-1:]]))
    return replace(findings, reasons=list(map(hide, findings.reasons)))


def _check_first(command: LaunchCommand) -> None:
    if importlib.util.find_spec(command.engine) is None:
        raise BadCommand(f"{command.engine} is not installed here; run this in the server's Python environment")
    if any(command.value(flag) is not None for flag in ("-h", "--help")):
        raise BadCommand("the command asks for the engine's help, and starts no server")
    if command.model.startswith(("/", ".", "~/")) and not Path(command.model).expanduser().exists():
        raise BadCommand("the model's folder is not on this machine; put there, or name, one with its config.json")
    for model in command.model, command.value("--speculative-draft-model-path") or "":
        if "gguf" in model.lower() and not Path(model).exists():
            raise BadCommand("the engine would download a GGUF model whole to read its config; name a local copy")
