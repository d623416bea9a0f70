"""The batches that the policy is fitted on and checked on, in the notation of `bench decode`."""

import math

# Few are powers of two, which share themselves among the SMs more evenly than real batches do.
REQUESTS = (1, 3, 8, 20, 48, 100, 200)
LENGTHS = (1000, 3000, 10_000, 32_000, 100_000)
_MOST_KEYS = 650_000  # beyond this, every choice is bound by memory alike

GRID = {
    (count, length): f"{count}x{length}" for count in REQUESTS for length in LENGTHS if count * length <= _MOST_KEYS
}
FITTED = (*GRID.values(), "70x500", "105x500", "140x400", "seed1", "seed4", "50k+20x700")
HELD_OUT = (
    *("1x6000", "1x50k", "2x18k", "5x1500", "12x7000", "30x2200", "36x12k", "64x4k", "80x1800", "120x700", "160x2500"),
    *("180x1500", "230x600", "seed13", "seed14", "seed18", "128k+63x1k", "9000+3x2500+9x300"),
)


def forced_counts(requests: int, longest: int, workers: int) -> list[int]:
    """Small counts, and those around one, two or three splits for each worker."""
    per_request = workers / requests
    counts = {1, 2, 3, *(int(per_request * share) for share in (0.25, 0.5, 0.75, 1, 2, 3))}
    if requests * 16 <= 8 * workers:  # a ragged batch's longest request wants more
        counts.add(16)
    return sorted({min(max(count, 1), math.ceil(longest / 64), 1024) for count in counts})
