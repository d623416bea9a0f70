"""The scratch memory that holds a slab of rows' scores. It is bounded whatever the context."""

MOST_BYTES = 256 << 20


def score_stride(width: int) -> int:
    """Rows of scores start on 128 bytes."""
    return max(-(-width // 32), 1) * 32


def row_bytes(width: int, k: int) -> int:
    """A token's scores, its picks before their page lookup, its length and its table row."""
    return 4 * (score_stride(width) + k + 2)


def workspace_bytes(tokens: int, width: int, k: int) -> int:
    """All that calls of up to this many tokens can use, if no token sees more than `width` keys."""
    return min(max(tokens, 1) * row_bytes(width, k), MOST_BYTES)
