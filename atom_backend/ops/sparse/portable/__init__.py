"""The portable tier of sparse MLA, in Triton."""
