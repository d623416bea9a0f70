"""What a short run keeps."""

import pytest

from tests.helpers.selection import short_run

TESTS = """
import pytest
from tests.helpers.selection import in_full

@pytest.mark.parametrize("heads", [1, 2, 3, in_full(4)])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_kernel(device, heads, rows, width): ...

@pytest.mark.parametrize("engine", "ab")
@pytest.mark.parametrize("flag", "xy")
def test_refusal(engine, flag): ...
"""


def test_it_uses_every_row_of_a_kernels_lists_and_every_combination_of_others(request, tmp_path):
    (path := tmp_path / "crossed_lists.py").write_text(TESTS)
    taken = short_run(pytest.Module.from_parent(request.session, path=path).collect())
    kernel = [item.callspec.params for item in taken if item.originalname == "test_kernel"]
    assert sorted((each["rows"], each["width"]) for each in kernel) == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert {each["heads"] for each in kernel} == {1, 2, 3}
    assert sum(item.originalname == "test_refusal" for item in taken) == 4
