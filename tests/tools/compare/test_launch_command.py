"""Command lines as operators paste them."""

import shlex

import pytest
import yaml

from atom_backend.tools.launch_command import BadCommand, read_command

JSON = '{"mode": 0, "note": "a; #b $c"}'


def flags(command):
    return command.flags(None)


@pytest.mark.parametrize(
    ("engine", "start"),
    [
        ("vllm", "A=1 vllm serve m"),
        ("vllm", "env A=1 /opt/venv/bin/vllm serve --model=m"),
        ("vllm", "export A=1 && uv run vllm serve m"),
        ("vllm", "A=1 python3.12 -m vllm.entrypoints.openai.api_server --model m"),
        ("sglang", "$ A=1 python3 -u -m sglang.launch_server --model_path m"),
        ("sglang", "A=1 sglang serve --model-path m"),
        ("sglang", "A=1 sglang serve m"),
    ],
)
def test_every_form_gives_the_same_command(engine, start):
    text = f"{start} -tp 8 --seed -1 --settings '{JSON}'"
    on_lines = "# the recipe\r\n" + text.replace(" --", " \\ \r\n  --") + "\r\n"
    lines_joined = shlex.split(text.replace(" --seed", " \\ --seed").replace(" -tp", " \\  -tp"))
    for words in [text], [on_lines], shlex.split(text), lines_joined:
        command = read_command(words)
        assert (command.engine, command.model, command.environment) == (engine, "m", {"A": "1"})
        assert flags(command) == ["-tp", "8", "--seed", "-1", "--settings", JSON]


@pytest.mark.parametrize(
    ("given", "stock", "atom"),
    [
        ("-tp 2", "-tp 2", "-tp 2 --attention-backend atom"),
        ("--attention_backend=ATOM -tp 2", "-tp 2", "--attention_backend=ATOM -tp 2"),
        ("--attention-backend fa3", "--attention-backend fa3", "--attention-backend atom"),
        ("-ac.backend FLASHMLA", "-ac.backend FLASHMLA", "--attention-backend atom"),
        (
            """-ac '{"backend":"X","a":1}'""",
            """-ac '{"backend":"X","a":1}'""",
            """-ac '{"a": 1}' --attention-backend atom""",
        ),
        ("""-ac '{"backend":"ATOM"}'""", "-ac {}", """-ac '{"backend":"ATOM"}'"""),
        (
            "--attention-backend fa3 --prefill-attention-backend atom",
            "--attention-backend fa3",
            "--attention-backend fa3 --prefill-attention-backend atom",
        ),
    ],
)
def test_the_two_sides_differ_only_in_their_backend(given, stock, atom):
    command = read_command([f"vllm serve m {given}"])
    assert (flags(command.as_stock()), flags(command.as_atom())) == (shlex.split(stock), shlex.split(atom))


def test_a_config_file_may_hold_the_model_and_our_flag(tmp_path):
    given, copy = tmp_path / "given.yaml", tmp_path / "copy.yaml"
    given.write_bytes("\ufeffmodel: m\r\nattention_backend: atom\r\nseed: 1\r\nenforce-eager: true\r\n".encode())
    command = read_command(["vllm", "serve", "--config", str(given), "--seed", "2"])
    assert (command.model, command.value("--seed"), command.as_atom()) == ("m", "2", command)
    assert command.as_stock().flags(copy) == ["--config", str(copy), "--seed", "2"]
    assert yaml.safe_load(copy.read_text()) == {"seed": 1, "enforce-eager": True}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("docker run -e KEY=secret image --model m", "the command inside it"),
        ("vllm serve --api-key secret", "names no model"),
        ("vllm serve m --api-key 'secret", "no closing quotation"),
        ("vllm serve m --api-key secret > log &", "a redirection"),
        ('vllm serve "$MODEL"', "shell variable"),
        ("vllm serve m \u2013tp 8", "typographic dash"),
        ("vllm serve my model", "quote a model's path"),
        ("vllm serve m --config missing.yaml", "cannot read the --config file"),
    ],
)
def test_a_refusal_names_the_cause_and_no_value(text, message):
    with pytest.raises(BadCommand, match=message) as refusal:
        read_command([text])
    assert "secret" not in str(refusal.value)
