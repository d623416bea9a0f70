"""Tuning tables: `table` and `lookup` serve decode, and the other modules are `atom-backend tune`."""
