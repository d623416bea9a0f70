"""The portable tier of prefill, in Triton."""
