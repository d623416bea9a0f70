"""Differentiable attention with a learned sink."""
