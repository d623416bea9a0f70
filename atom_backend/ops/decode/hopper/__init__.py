"""The Hopper tier of decode: two CUDA C++ kernels for bfloat16 and float16."""
