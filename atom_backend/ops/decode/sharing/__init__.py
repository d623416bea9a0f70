"""Shared prefixes: which requests have the same leading pages, and how decode reads those once for several."""
