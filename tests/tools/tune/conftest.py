import pytest

from atom_backend.ops.decode.tuning import lookup
from tests.tools.conftest import command, graphs  # noqa: F401


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's folder."""
    monkeypatch.setenv("ATOM_TUNING_DIR", str(tmp_path / "tuning"))
    lookup.user_folder().mkdir()
    return lookup.user_folder()
