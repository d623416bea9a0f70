"""The indexer of sparse models: scores a request's keys for each query token, and picks the best."""
