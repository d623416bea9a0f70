import runpy
from pathlib import Path

from atom_backend.serving import checked

ROOT = Path(__file__).parents[2]


def test_the_page_is_current(capsys):
    runpy.run_path(str(ROOT / "scripts/support_matrix.py"), run_name="__main__")
    page = (ROOT / "docs/support.md").read_text()
    assert capsys.readouterr().out == page, "run: python scripts/support_matrix.py > docs/support.md"


def test_only_known_features_are_listed_as_checked():
    for (engine, _), features in [*checked.ON_GPU.items(), *checked.ON_CPU.items()]:
        assert all(engine in checked.FEATURES[feature][1] for feature in features)
