"""The portable tier of top-k, in Triton."""
