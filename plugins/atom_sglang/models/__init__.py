"""A module for each family of sparse models."""
