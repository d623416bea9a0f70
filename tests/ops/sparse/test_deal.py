"""How the Hopper tier deals tokens to its workers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atom_backend.ops.sparse.hopper.deal import Deal, deal_tokens


@given(st.integers(0, 5000), st.integers(1, 200), st.integers(1, 132))
def test_a_deal_meets_the_kernels_conditions(tokens, tiles, most_workers):
    deal = deal_tokens(tokens, tiles, most_workers)
    assert deal.whole_tokens + deal.split_tokens == tokens
    assert min(tokens, 1) <= deal.workers <= most_workers
    if deal.split_tokens:
        assert deal.whole_tokens % deal.workers == 0
        assert deal.split_tokens < deal.sharers <= min(deal.workers, deal.split_tokens * tiles)


@pytest.mark.parametrize(
    ("tokens", "tiles", "deal"),
    [
        (4, 32, Deal(128, 0, 4, 128)),
        (32, 10, Deal(128, 0, 32, 128)),
        (72, 32, Deal(132, 0, 72, 132)),
        (140, 32, Deal(132, 132, 8, 128)),
        (256, 32, Deal(132, 256)),
        (4, 1, Deal(4, 4)),
    ],
)
def test_the_device_is_filled_where_that_pays(tokens, tiles, deal):
    assert deal_tokens(tokens, tiles, 132) == deal
