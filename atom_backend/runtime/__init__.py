"""Builds and launches kernels: devices, caches and argument checks. It knows no attention."""
