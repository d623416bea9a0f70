"""`atom-backend compare` with SGLang's benchmark client."""

import pytest

from atom_backend.tools.accuracy.processes import ProcessGroup
from tests.plugins.sglang.servers import fork_server
from tests.tools.compare.test_command import compare_running_servers

pytestmark = pytest.mark.sglang_on_cpu


def test_running_servers_take_turns_at_the_same_new_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ProcessGroup, "_spawn", staticmethod(fork_server))  # here SGLang imports only in such a fork
    compare_running_servers("sglang", monkeypatch)
