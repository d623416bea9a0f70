"""The Hopper tier of sparse MLA: CUDA C++ kernels that gather their keys, on the main loop of `kernels/mla/`."""
