"""Merges two partial attention results into the result over the union of their keys."""
