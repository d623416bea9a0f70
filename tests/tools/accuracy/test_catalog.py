"""Case files as people save them, and the choice among cases."""

import subprocess

import pytest

from atom_backend.tools.accuracy.catalog import BadCases, read_cases, select
from atom_backend.tools.accuracy.flags import read_flags, split_words

TEXT = """\
format: atom-accuracy/1
cases:
  - name: mine
    level: pr
    engine: vllm
    model: ./weights
    task: lm-eval
    threshold: 0.94
    baseline: {value: 0.955, source: Müller's run}
    args: --tp 8 --ratio 0.10 --json '{"a":1}'
    env: {Mixed_Case: no}
"""


def read(tmp_path, content):
    (tmp_path / "my.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_cases(tmp_path / "my.yaml")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode("utf-16"),
        TEXT.replace("0.94", '"0.94"').replace("0.955", "' 0.955 '"),
        TEXT.replace("cases:", "Cases:").replace("level: pr", "LEVEL: PR").replace("vllm", "vLLM"),
        TEXT.replace("format: atom", "Format: ATOM").replace("lm-eval", "LM_Eval") + "    Start-Timeout-S:\n",
        TEXT.replace(
            "args: --tp 8 --ratio 0.10 --json '{\"a\":1}'", "args: [--tp, 8, [--ratio 0.10], --json, '{\"a\":1}']"
        ),
        TEXT.replace("args: --tp 8 ", "args: |\n      --tp 8 \\\n      "),
        TEXT.replace("args: --tp 8 ", "args: >-\n      --tp 8 \\\n      "),
        TEXT.replace("args: --tp 8 ", "args: |\n      # it's mine\n      --tp 8\n      # --enforce-eager \\\n      "),
        f"---\n{TEXT}---\n",
    ],
    ids=[
        "plain",
        "Windows",
        "UTF-16 with NBSP",
        "quoted numbers",
        "letter case",
        "spellings",
        "a list",
        "a pasted command",
        "a pasted command, folded",
        "comments",
        "document markers",
    ],
)
def test_each_spelling_gives_the_same_case(tmp_path, content):
    (case,) = read(tmp_path, content)
    assert (case.level, case.engine, case.task, case.threshold) == ("pr", "vllm", "lm-eval", 0.94)
    assert (case.baseline.value, case.baseline.source) == (0.955, "Müller's run")
    assert case.args == ("--tp", "8", "--ratio", "0.10", "--json", '{"a":1}')
    assert (case.env, case.model) == ({"Mixed_Case": "no"}, str(tmp_path / "weights"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: atom-accuracy/1\n", "", "my.yaml: format: missing; this release reads atom-accuracy/1"),
        ("accuracy/1", "accuracy/2", "my.yaml: format: 'atom-accuracy/2'"),
        ("threshold", "treshold", "my.yaml, case mine: treshold: no such field"),
        ("0.94", "0,94", "case mine: threshold: Input should be a valid number"),
        ("0.94", "nan", "case mine: threshold: Input should be a finite number"),
        ("0.94", "94", "case mine: threshold is 94, but accuracy is a fraction"),
        ("level: pr", "level: pr\n    level: main", "my.yaml, line 5: level is given twice"),
        ("level: pr", "level: pr\n    Level: main", "case mine: level is given twice"),
        ("name: mine", "name: ../mine", "name: names a folder, so use only"),
        ("vllm", "trtllm", "engine: Input should be 'vllm' or 'sglang' (got 'trtllm')"),
        (", source: Müller's run", "", "case mine: baseline.source: missing"),
        ("--tp 8", "--host=0.0.0.0", "args: holds --host, which atom-backend sets itself"),
        ("--tp 8", "vllm serve", "give only the server's flags"),
        ("--tp 8", "--tp '8", "args: No closing quotation"),
        ("lm-eval", "parity", "model must be a random one for the task parity"),
        ("./weights", "random:v5", "model: the random models are v3,"),
        ("env:", "lm_eval: {data_file: gone.jsonl}\n    env:", "lm_eval.data_file: there is no file"),
        ('"a":1', '"a": 1', "line 10: mapping values are not allowed here; text that holds"),
        ("./weights", "~nobody-here/model", "model: ~nobody-here is no user's home folder"),
        ("env:", "lm_eval: {data_file: ~nobody-here/a.csv}\n    env:", "data_file: ~nobody-here is no user's home"),
        ("args: --tp 8 ", "args: >-\n      --tp 8 # eight\n      ", "args: has a # comment in lines that YAML joins"),
        ("cases:", "---\ncases:", "line 3: a second document follows ---"),
        ("    level", "\tlevel", "my.yaml, line 4:"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_field(tmp_path, old, new, message):
    with pytest.raises(BadCases) as error:
        read(tmp_path, TEXT.replace(old, new))
    assert message in str(error.value)


def test_another_encoding_is_refused_with_its_line(tmp_path):
    with pytest.raises(BadCases, match="line 9: not UTF-8"):
        read(tmp_path, TEXT.encode("cp1252"))


@pytest.mark.parametrize(
    "text",
    [
        "--a my\\ dir --b my\\ \\ #dir",
        "--a b#c --d '#e' \"f #g\" \\#h ''#i",
        "--a b\\\n#c --d \\\n#e",
        "--a 1 # it's --b\n--c 'x\\ y'",
        "--a 1\\\n  --b x\\\ny \"z\\\nz\" 'w\\\nw' \\\\",
    ],
)
def test_flags_are_split_as_a_shell_splits_them(text):
    printed = subprocess.check_output(["bash", "-c", f"words=({text}\n); printf '%s\\0' \"${{words[@]}}\""], text=True)
    assert split_words(text) == printed.split("\0")[:-1]


def test_a_short_flag_ends_the_values_of_the_one_before():
    flags = read_flags(["--api-key", "-hush", "-tp", "2", "--seed", "-1", "-O3"])
    assert flags == {"--api-key": ["-hush"], "-tp": ["2"], "--seed": ["-1"], "-O3": []}


@pytest.mark.parametrize("escape", ["\\U00110000", "\\UFFFFFFFF"])
def test_an_escape_that_is_no_character_is_refused(tmp_path, escape):
    with pytest.raises(BadCases, match="out of range"):
        read(tmp_path, TEXT.replace("./weights", f'"{escape}"'))


def test_a_lists_item_may_start_with_a_hash(tmp_path):
    (case,) = read(tmp_path, TEXT.replace("args: --tp 8", "args: [--colour, '#f00']  #"))
    assert case.args == ("--colour", "#f00")


def nested(levels, width):
    lists = [f"  - &a{level + 1} [{', '.join([f'*a{level}'] * width)}]\n" for level in range(levels)]
    return f"shared:\n  - &a0 --flag\n{''.join(lists)}" + TEXT.replace("args: --tp 8", f"args: *a{levels} #")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested(11, 9), "200,000 values, counting each use of an alias"),
        (nested(2000, 1), "more than 50 levels"),
        ("a: &a [*a]", "more than 50 levels"),
        ("[" * 1000, "more than 50 levels"),
        (TEXT + " " * 4_000_000, "over 4 MB"),
    ],
    ids=["wide", "deep", "endless", "brackets", "long"],
)
def test_a_file_past_the_limits_is_refused(tmp_path, content, message):
    with pytest.raises(BadCases, match=message):
        read(tmp_path, content)
    assert list(read_flags(["--config", str(tmp_path / "my.yaml")])) == ["--config"]


def test_a_folder_needs_no_slash_and_may_come_from_a_mac(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "mine", "vllm-v3":
        (tmp_path / name).mkdir()
    (tmp_path / "mine" / "a.yaml").write_text(TEXT)
    (tmp_path / "mine" / "._a.yaml").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X\xff")
    (tmp_path / "mine" / ".#a.yaml").symlink_to("editor@host.1")
    assert names("mine") == names("mine/") == ["mine"] and names("vllm-v3") == ["vllm-v3"]


def names(*choices, **filters):
    return [case.name for case in select(choices, **filters)]


def test_a_level_includes_those_before_it():
    assert names(level="pr", engine="vllm") == ["vllm-v3-quick", "vllm-v32"]
    assert set(names(level="pr")) < set(names(level="main")) < set(names(level="nightly")) == set(names())


def test_files_replace_the_shipped_cases_and_names_pick(tmp_path):
    read(tmp_path, TEXT)
    assert names(str(tmp_path)) == names(str(tmp_path / "my.yaml"), "MINE") == ["mine"]
    assert names("*-r1-*", "vllm-r1-gsm8k") == ["vllm-r1-gsm8k", "sglang-r1-gsm8k"]
    with pytest.raises(BadCases, match="no case is named 'vllm-v3'"):
        names(str(tmp_path), "vllm-v3")
    with pytest.raises(BadCases, match="leave no case"):  # or a gate would pass with nothing run
        names(str(tmp_path), engine="sglang")
    (tmp_path / "copy.yml").write_text(TEXT)
    with pytest.raises(BadCases, match=r"already used in .*copy\.yml"):
        names(str(tmp_path))
