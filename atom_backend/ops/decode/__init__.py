"""Absorbed MLA attention over a paged latent cache: decode, speculative verify and extend."""
