"""Decides whether a call's tokens work in teams, and of how many."""

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.ops.sparse.workspace import workspace_bytes

TEAM_ROWS = 64
MOST_TEAM_TOKENS = 8
_RANGE_BYTES = 2 * MOST_TEAM_TOKENS * 8  # of a team
_MOST_PICKS = 2**27  # places on a team's line are counted in 32 bits


def least_team_tokens(heads: int, sm_count: int) -> int:
    """Teams are not split, so there must be enough of them for half of the SMs."""
    return _team_size(heads) * sm_count // 2


def _team_size(heads: int) -> int:
    return min(max(TEAM_ROWS // heads, 1), MOST_TEAM_TOKENS)


def slides(call: SparseCall) -> bool:
    """`sliding` counts only if a tile has room for two tokens. With more heads, the plain path is faster."""
    return call.sliding and _team_size(call.out.shape[1]) > 1


def team_tokens(call: SparseCall, sm_count: int) -> int:
    """1 if each token works alone."""
    tokens, heads, latent = call.out.shape
    if not slides(call) or call.batch_invariant or tokens < least_team_tokens(heads, sm_count):
        return 1
    size = _team_size(heads)
    has_room = -(-tokens // size) * _RANGE_BYTES <= workspace_bytes(call.out.device, heads, latent)
    return size if has_room and all(source.indices.shape[1] <= _MOST_PICKS for source in call.sources) else 1
