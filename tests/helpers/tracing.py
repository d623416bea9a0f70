"""Runs functions under `torch.compile`, and fails if it traces ours."""

from contextlib import contextmanager
from unittest import mock

import torch


@contextmanager
def nothing_of_ours_traced():
    """Fails at the first function of ours that Dynamo enters, as a frame or inlined. Starts with nothing compiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    traced, run = [], InstructionTranslatorBase.run

    def check_then_run(translator):
        if translator.f_globals.get("__name__", "").startswith(("atom_backend", "atom_sglang")):
            traced.append(translator.f_code.co_name)
        assert not traced, f"Dynamo traced {traced}"
        return run(translator)

    torch.compiler.reset()
    with mock.patch.object(InstructionTranslatorBase, "run", check_then_run):
        yield
    assert not traced


def compiled(function, device, **options):
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # on a CPU, Inductor needs a slow C++ compiler
    return torch.compile(function, backend=backend, **options)
