"""The operations. Each has its public function in `api.py`, a reference, and a folder for each tier of kernels."""
