"""Exact top-k selection, with the page lookup that follows it."""
