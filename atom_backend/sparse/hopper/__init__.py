"""The Hopper tier of sparse MLA: CUDA C++ kernels that gather their keys, built on dense decode's parts."""
