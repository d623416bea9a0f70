"""Attention in the expanded form, over packed requests of any lengths."""
