"""A launch that is refused, and the same launch once its advice has been followed."""

import os
import shlex
from typing import NamedTuple
from unittest import mock

import pytest

ATOM = "--attention-backend atom"


class Advice(NamedTuple):
    """Each of the flags may also be `VARIABLE=value`."""

    model: str
    refused: str
    says: str
    followed: str

    def __str__(self):
        return f"{self.model} {self.refused.removeprefix(ATOM)}"[:90]

    def check(self, launch):
        """`launch(model, flags)` goes as far as a server does before it loads weights."""
        with pytest.raises(ValueError) as refusal:
            _run(launch, self.model, self.refused)
        assert self.says in str(refusal.value)
        _run(launch, self.model, self.followed)


def _run(launch, model, command):
    words = shlex.split(command)
    variables = [word for word in words if "=" in word and word.partition("=")[0].isupper()]
    with mock.patch.dict(os.environ, dict(word.split("=") for word in variables)):
        launch(model, [word for word in words if word not in variables])
