"""Device code that several operations share. `mla/` is dense and sparse attention's main loop and combine."""
