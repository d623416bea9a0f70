"""A module for each kind of sparse attention, under the name that the families' records give it.

A worker that will build such a model calls the module's `install`.
"""
