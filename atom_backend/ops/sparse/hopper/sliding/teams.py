"""Decides whether a call's tokens work in teams, and of how many."""

import math

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.ops.sparse.workspace import workspace_bytes

TEAM_ROWS = 64
MOST_TEAM_TOKENS = 8
_RANGE_BYTES = 2 * MOST_TEAM_TOKENS * 8  # of a team
_MOST_PICKS = 2**27  # places on a team's line are counted in 32 bits


def least_team_tokens(heads: int, sm_count: int) -> int:
    """The tokens that would get through alone in the time of one round of teams, which are never split."""
    return math.ceil(sm_count * (3 if heads <= 8 else 1.9 if heads <= 16 else 1.3))


def _team_size(heads: int) -> int:
    return min(max(TEAM_ROWS // heads, 1), MOST_TEAM_TOKENS)


def _slides(call: SparseCall) -> bool:
    """`sliding` counts only if a tile has room for two tokens. With more heads, the plain path is faster."""
    return call.sliding and _team_size(call.out.shape[1]) > 1


def team_tokens(call: SparseCall, sm_count: int) -> int:
    """1 if each token works alone."""
    tokens, heads, latent = call.out.shape
    size = _team_size(heads)
    rounds = -(-tokens // (size * sm_count))
    if not _slides(call) or call.batch_invariant or tokens < max(rounds, 1) * least_team_tokens(heads, sm_count):
        return 1
    has_room = -(-tokens // size) * _RANGE_BYTES <= workspace_bytes(call.out.device, heads, latent)
    return size if has_room and all(source.indices.shape[1] <= _MOST_PICKS for source in call.sources) else 1
