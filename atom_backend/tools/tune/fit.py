"""Chooses tiles and the policy's constants from measured points. It needs no GPU."""

import itertools
import statistics
from collections.abc import Mapping, Sequence

from atom_backend.ops.decode.tuning.table import HeldOut, SplitPolicy
from atom_backend.tools.tune.points import Model, Point, Trial

MEAN_LOSS_LIMIT, WORST_LOSS_LIMIT = 0.03, 0.10

# The first is the one on which tiles are compared, and wins ties.
POLICIES = tuple(
    SplitPolicy(least_tiles=least_tiles, slack=slack, start_cost=start_cost, margin=margin)
    for least_tiles, slack, start_cost, margin in itertools.product(
        (1, 2, 3), (0.04, 0.15, 0.4, 0.8), (1, 0, 2), (1, 2)
    )
)
_WORST_WEIGHT = MEAN_LOSS_LIMIT / WORST_LOSS_LIMIT
_LEAST_TILE_GAIN = 0.02  # above the noise


def trials_for(tiles: Sequence[int]) -> list[Trial]:
    """Every policy on the first tile, which is the default, and one on each of the others."""
    return [*(Trial(tiles[0], policy) for policy in POLICIES), *(Trial(rows, POLICIES[0]) for rows in tiles[1:])]


def _cost(losses: Sequence[float]) -> float:
    return statistics.fmean(losses) + _WORST_WEIGHT * max(losses)


def best_policy(points: Sequence[Point]) -> SplitPolicy:
    """The points share a tile."""
    return min(POLICIES, key=lambda policy: _cost([point.loss(Trial(point.tile_rows, policy)) for point in points]))


def best_tile(points: Sequence[Point], tiles: Sequence[int]) -> int:
    """A plan keeps its tile for all batches, so another must gain on average and lose much on none."""
    times = {rows: [point.outcome(Trial(rows, POLICIES[0])).time_us for point in points] for rows in tiles}
    gains = {tiles[0]: _LEAST_TILE_GAIN}
    for rows in tiles[1:]:
        ratios = [time / default for time, default in zip(times[rows], times[tiles[0]], strict=True)]
        if max(ratios) <= 1 + WORST_LOSS_LIMIT:
            gains[rows] = 1 - statistics.geometric_mean(ratios)
    return max(gains, key=gains.__getitem__)


def fit(points: Mapping[Model, Sequence[Point]], tiles: Mapping[Model, Sequence[int]]) -> dict[Model, Trial]:
    """Models with the same cache and tile share a policy."""
    chosen = {}
    for model, own in points.items():
        rows = best_tile(own, tiles[model])
        shared = [
            point
            for other in points
            if (other.cache, tiles[other][0]) == (model.cache, rows)
            for point in points[other]
        ]
        chosen[model] = Trial(rows, best_policy(shared) if shared else POLICIES[0])
    return chosen


def beats(losses: Sequence[float], rival_losses: Sequence[float]) -> bool:
    """Both are against the same forced counts on the same shapes. A tie is no win."""
    return _cost(losses) < _cost(rival_losses)


def summarise(losses: Sequence[float]) -> HeldOut:
    """A gain on one shape does not offset a loss on another."""
    losses = [max(loss, 0.0) for loss in losses]
    return HeldOut(shapes=len(losses), mean_loss=round(statistics.fmean(losses), 4), worst_loss=round(max(losses), 4))


def is_close_enough(held_out: HeldOut) -> bool:
    return held_out.mean_loss <= MEAN_LOSS_LIMIT and held_out.worst_loss <= WORST_LOSS_LIMIT
