"""The portable tier of the backward pass, in Triton."""
