"""The portable tier of decode, in Triton."""
