"""`atom-backend compare` with SGLang's benchmark client."""

from tests.tools.compare.test_command import compare_running_servers


def test_running_servers_take_turns_at_the_same_new_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compare_running_servers("sglang", monkeypatch)
