"""How the Hopper tier shares tokens among its workers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atom_backend.ops.sparse.hopper.schedule import TokenSchedule, schedule_tokens
from atom_backend.ops.sparse.hopper.sliding.teams import sure_team_tokens, teams_are_faster


@given(st.integers(0, 5000), st.integers(1, 200), st.integers(1, 132))
def test_a_schedule_meets_the_kernels_conditions(tokens, tiles, most_workers):
    schedule = schedule_tokens(tokens, tiles, most_workers)
    assert schedule.whole_tokens + schedule.split_tokens == tokens
    assert min(tokens, 1) <= schedule.workers <= most_workers
    if schedule.split_tokens:
        assert schedule.whole_tokens % schedule.workers == 0
        assert schedule.split_tokens < schedule.split_workers <= min(schedule.workers, schedule.split_tokens * tiles)


@pytest.mark.parametrize(
    ("tokens", "tiles", "schedule"),
    [
        (4, 32, TokenSchedule(128, 0, 4, 128)),
        (32, 10, TokenSchedule(128, 0, 32, 128)),
        (72, 32, TokenSchedule(132, 0, 72, 132)),
        (140, 32, TokenSchedule(132, 132, 8, 128)),
        (256, 32, TokenSchedule(132, 256)),
        (4, 1, TokenSchedule(4, 4)),
    ],
)
def test_the_device_is_filled_where_that_pays(tokens, tiles, schedule):
    assert schedule_tokens(tokens, tiles, 132) == schedule


@pytest.mark.parametrize(
    ("tokens", "heads", "tiles", "has_copy", "in_teams"),
    [
        (263, 8, 8, False, False),
        (390, 8, 8, False, True),
        (263, 16, 2, False, False),
        (263, 16, 8, False, False),
        (400, 16, 2, False, True),
        (390, 32, 18, True, False),
        (390, 32, 18, False, True),
    ],
)
def test_tokens_work_in_teams_where_that_was_measured_to_be_faster(tokens, heads, tiles, has_copy, in_teams):
    assert teams_are_faster(tokens, heads, tiles, 132, has_copy) == in_teams


@given(st.integers(1, 32), st.integers(1, 5000), st.integers(1, 200), st.booleans())
def test_the_tokens_of_the_warm_up_always_work_in_teams(heads, tiles, sm_count, has_copy):
    assert teams_are_faster(sure_team_tokens(heads, sm_count), heads, tiles, sm_count, has_copy)
