"""The standard loads, and the operator's prompts."""

import pytest

from atom_backend.tools.compare.loads import LOADS, BadLoad, choose_load

LINES = '{"prompt": "é\u2028", "id": 1}\n\n{"prompt": [1, 2], "max_tokens": 9}\n'


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("context", [24, 512, 1216, 8192, 33_900, 163_840])
def test_a_load_is_cut_only_as_far_as_the_context_needs(load, context):
    whole, fitted = load.shared_tokens + load.own_tokens + load.output_tokens, load.fitted(context, None)
    assert fitted.shared_tokens + fitted.own_tokens + fitted.output_tokens == min(whole, context - 16)
    assert fitted.was_cut == (whole > context - 16) and fitted.own_tokens > 0 and fitted.output_tokens > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "own").write_text(LINES, encoding=encoding, newline="\r\n")
    load = choose_load(str(tmp_path / "own"), concurrency=3).fitted(1000, lambda body: list(map(ord, body["prompt"])))
    assert load.traffic(seed=0) == ([], [[0xE9, 0x2028], [1, 2]], [200, 9], 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"}', "it needs prompt"),
        ('{"prompt": ["a"]}', "it needs prompt"),
        ('{"prompt": "a", "output_tokens": 1}', "at least 2"),
        ('{"prompt": "a", "messages": [{}]}', "keep one"),
        ("[", "one JSON object on each line"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "own").write_text(LINES + line, encoding="utf-8")
    with pytest.raises(BadLoad, match=f"line 4: .*{message}"):
        choose_load(str(tmp_path / "own"))
