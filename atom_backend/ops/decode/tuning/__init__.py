"""Reads the tuning tables, which hold the constants of decode's split policy for each GPU."""
