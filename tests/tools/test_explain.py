"""What `explain` and `warmup` refuse before they ask an engine. Each plugin's tests have the rest."""

import os
from unittest import mock

import pytest

import atom_backend.tools.warmup  # noqa: F401 - now, since the command hides TRITON_INTERPRET from what it imports


@pytest.mark.parametrize("name", ["explain", "warmup"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpu v100 -- vllm serve model", "supported values are sm_80"),
        ("--gpu h200 -- docker run image", "give the command inside it"),
        ("--gpu h200 -- vllm serve /no/such/folder", "folder is not on this machine"),
        ("--gpu h200 -- vllm serve owner/model-GGUF:Q4_0", "name a local copy"),
        ("--gpu h200 -- vllm serve model --help", "starts no server"),
    ],
)
def test_bad_input(command, name, line, message):
    with mock.patch.dict(os.environ):
        result = command(name, *line.split())
    assert result.exit_code == 2 and message in result.output


def test_warmups_own_options_do_not_mix_with_a_command(command):
    with mock.patch.dict(os.environ):
        result = command("warmup", "--tp", "2", "--", "vllm", "serve", "model")
    assert result.exit_code == 2 and "settles the rest" in result.output
