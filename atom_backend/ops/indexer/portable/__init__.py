"""The portable tier of the indexer, in Triton."""
