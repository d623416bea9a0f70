"""The workflow's choice of cases, by running its own script."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

WORKFLOW = yaml.safe_load((Path(__file__).parents[3] / ".github" / "workflows" / "accuracy.yml").read_text())
BOTH = ["vllm", "sglang"]


@pytest.mark.parametrize(
    ("event", "labels", "level", "engines"),
    [
        ("pull_request", "", "", BOTH),
        ("pull_request", "vllm", "main", ["vllm"]),
        ("pull_request", "sglang", "main", ["sglang"]),
        ("pull_request", "vllm sglang", "main", BOTH),
        ("pull_request", "full vllm", "nightly", BOTH),
        ("pull_request_review", "full", "pr", BOTH),
        ("push", "", "main", BOTH),
        ("schedule", "", "nightly", BOTH),
        ("workflow_dispatch", "", "pr", BOTH),
    ],
)
def test_an_event_and_its_labels_choose_the_cases(tmp_path, event, labels, level, engines):
    given = {name.upper(): json.dumps(name in labels.split()) for name in ("full", "vllm", "sglang")}
    given |= {"EVENT": event, "ASKED": "pr", "GITHUB_OUTPUT": str(tmp_path / "outputs")}
    subprocess.run(["/bin/bash", "-ec", WORKFLOW["jobs"]["choose"]["steps"][0]["run"]], env=given, check=True)
    assert (tmp_path / "outputs").read_text() == f"level={level}\nengines={json.dumps(engines)}\n"
