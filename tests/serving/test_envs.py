import ast
import re
from pathlib import Path

import pytest

from atom_backend import envs

ROOT = Path(__file__).parents[2]
SETTINGS = [value for value in vars(envs).values() if isinstance(value, envs.Choice | envs.Text)]
CHOICES = [setting for setting in SETTINGS if isinstance(setting, envs.Choice)]


def test_no_other_module_reads_a_setting():
    """A message may mention one, if it is declared."""
    names = {setting.name for setting in SETTINGS}
    for file in {*ROOT.glob("atom_backend/**/*.py"), *ROOT.glob("plugins/**/*.py")} - {ROOT / "atom_backend/envs.py"}:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
                text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
                assert not re.fullmatch(r"ATOM_\w+", text), file
                assert set(re.findall(r"\bATOM_[A-Z0-9_]+", text)) <= names, file


@pytest.mark.parametrize("setting", CHOICES, ids=lambda setting: setting.name)
def test_a_bad_value_gets_one_line(monkeypatch, setting):
    monkeypatch.setenv(setting.name, "yes\nplease")
    with pytest.raises(envs.BadSetting, match=rf"^{setting.name} is 'yes.*'; supported values are '.*'\Z"):
        setting.get()


@pytest.mark.parametrize(
    ("setting", "typed", "value"),
    [
        (envs.KERNELS, " Portable\r\n", "portable"),
        (envs.KERNELS, " ", "auto"),
        (envs.FP8_QUERIES, "", None),
        (envs.SHARE_PREFIXES, "", True),
        (envs.SHARE_PREFIXES, "0", False),
        (envs.API_KEY, "Sesame\n", "Sesame"),
    ],
)
def test_values_are_read_as_people_type_them(monkeypatch, setting, typed, value):
    monkeypatch.setenv(setting.name, typed)
    assert setting.get() == value
