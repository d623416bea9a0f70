"""Decides whether a call's tokens work in teams, and of how many."""

from typing import NamedTuple

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.ops.sparse.hopper.unpacking import copy_for
from atom_backend.ops.sparse.workspace import workspace_bytes

TEAM_ROWS = 64
MOST_TEAM_TOKENS = 8
_RANGE_BYTES = 2 * MOST_TEAM_TOKENS * 8  # of a team
_MOST_PICKS = 2**27  # places on a team's line are counted in 32 bits


class _Costs(NamedTuple):
    """Of one way to attend, fitted to V4's layers on an H200."""

    call_us: float
    round_us: float  # in which each SM starts and ends a token or a team
    tile_us: tuple[float, float, float]  # at up to 8, up to 16 and more heads

    def time_us(self, heads: int, rounds: int, tiles_an_sm: float) -> float:
        tile_us = self.tile_us[0 if heads <= 8 else 1 if heads <= 16 else 2]
        return self.call_us + rounds * self.round_us + tiles_an_sm * tile_us


_IN_TEAMS = _Costs(6.2, 4.2, (2.47, 2.47, 2.47))
_ALONE = _Costs(4.4, 1.45, (1.02, 1.35, 2.24))
_ALONE_OVER_COPY = _Costs(8.1, 1.7, (1.08, 1.08, 1.42))


def teams_are_faster(tokens: int, heads: int, tiles: int, sm_count: int, has_copy: bool) -> bool:
    """Teams are never split, whereas single tokens share their last round among all SMs."""
    rounds, alone = -(-tokens // (_team_size(heads) * sm_count)), _ALONE_OVER_COPY if has_copy else _ALONE
    alone_us = alone.time_us(heads, -(-tokens // sm_count), tokens * tiles / sm_count)
    return _IN_TEAMS.time_us(heads, rounds, rounds * tiles) < alone_us


def sure_team_tokens(heads: int, sm_count: int) -> int:
    """Tokens that are faster in teams, however many keys they pick."""
    return 4 * _team_size(heads) * sm_count


def _team_size(heads: int) -> int:
    return min(max(TEAM_ROWS // heads, 1), MOST_TEAM_TOKENS)


def team_tokens(call: SparseCall, sm_count: int) -> int:
    """1 if each token works alone."""
    tokens, heads, latent = call.out.shape
    size = _team_size(heads)
    if not call.sliding or size == 1 or call.batch_invariant:
        return 1
    if not teams_are_faster(tokens, heads, call.most_splits, sm_count, copy_for(call) is not None):
        return 1
    has_room = -(-tokens // size) * _RANGE_BYTES <= workspace_bytes(call.out.device, heads, latent)
    return size if has_room and all(source.indices.shape[1] <= _MOST_PICKS for source in call.sources) else 1
