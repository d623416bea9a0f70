"""The top-k kernel for H100 and H200, in CUDA C++."""
