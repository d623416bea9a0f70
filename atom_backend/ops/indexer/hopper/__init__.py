"""The Hopper tier of the indexer, in CUDA C++."""
