import pytest
from typer.testing import CliRunner

from atom_backend.tools.bench import runner, timing
from atom_backend.tools.cli import app


@pytest.fixture
def command():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def graphs(device, monkeypatch):
    """Lets `bench` run here, with every call taking 10 microseconds. Without a GPU, a replay is one more call."""
    monkeypatch.setattr(timing, "MOST_COPIES", 2)
    monkeypatch.setattr(timing, "microseconds", lambda graphs, copies, *_: dict.fromkeys(graphs, 10.0))
    if device.type == "cuda":
        return

    def capture(call, copies, *_):
        outputs = call(copies - 1)

        def replay():
            for output, fresh in zip(outputs, call(copies - 1), strict=True):
                output.copy_(fresh)

        return timing.Captured(replay, outputs)

    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(runner, "timing_device", lambda *_: device)
