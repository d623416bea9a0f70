"""The portable tier of merge, in Triton."""
