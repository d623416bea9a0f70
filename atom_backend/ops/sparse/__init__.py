"""Sparse MLA: each query token attends to its own list of cache slots."""
