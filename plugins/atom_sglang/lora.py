"""What an adapter on `kv_b_proj` means for the form of attention."""

from typing import Any


def needs_absorbed_form(attn: Any, batch: Any) -> bool:
    """The expanded form projects a prefix's rows too, but SGLang maps only the batch's new tokens to their adapters."""
    return (
        getattr(attn.kv_b_proj, "set_lora", False) and any(batch.lora_ids or ()) and any(batch.extend_prefix_lens_cpu)
    )
