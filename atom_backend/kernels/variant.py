"""Designs of the main loop in mla/ that wait to be timed. mla/rows.cuh describes them."""

# All but `NARROW_THIRD_BACK` are for wide tiles. A `HOLDS_BACK` of -1 leaves the choice to the launcher.
VARIANT = {
    "THIRD_BACK": 0,
    "NARROW_THIRD_BACK": 0,
    "TAKES_TURNS": 0,
    "LAZY_MAX": 0,
    "WARP_ARRIVES": 0,
    "HOLDS_BACK": -1,
}


def design_macros(wide: bool, holds_back: bool, may_reorder: bool) -> dict[str, int]:
    """Batch-invariant decode and the widening of fp8 keys keep their buffers, and the order of their products."""
    macros = {name: VARIANT[name] if wide else 0 for name in ("LAZY_MAX", "WARP_ARRIVES")}
    macros["THIRD_BACK"] = may_reorder and VARIANT["THIRD_BACK" if wide else "NARROW_THIRD_BACK"]
    macros["TAKES_TURNS"] = may_reorder and wide and VARIANT["TAKES_TURNS"]
    holds_back = holds_back if VARIANT["HOLDS_BACK"] < 0 else bool(VARIANT["HOLDS_BACK"])
    macros["HOLDS_BACK"] = may_reorder and wide and holds_back and not macros["TAKES_TURNS"]
    return macros


def with_third_back(shared_bytes: int, latent: int, tile_rows: int) -> int:
    return 227 * 1024 if tile_rows == 64 else shared_bytes + 64 * (latent // 2 + 64) * 2
