"""The parts of a kernel's parameter that several operations share, as the headers here declare them."""

import torch

from atom_backend.runtime.strides import lse_strides
from atom_backend.runtime.structs import DIVISOR, FLOAT, I64, INT, POINTER, Struct, divisor_fields

# In merge.cuh.
STRIDED_ROWS = Struct("Strided<Element>", first=POINTER, token_stride=I64, head_stride=I64)
STRIDED_LSE = Struct("Strided<float>", first=POINTER, token_stride=I64, head_stride=I64)

# In mla/call.cuh.
CALL = Struct(
    "Call",
    **dict.fromkeys(("q_latent", "q_rope", "sink", "q_scale", "kv_scale"), POINTER),
    **dict.fromkeys(("out", "lse", "partial_out", "partial_stats"), POINTER),
    **dict.fromkeys(("latent_token", "latent_head", "rope_token", "rope_head"), I64),
    **dict.fromkeys(("out_token", "out_head", "lse_token", "lse_head"), I64),
    heads=DIVISOR,
    logit_scale=FLOAT,
    value_scale=FLOAT,
    workers=INT,
)


def strided_fields(**tensors: torch.Tensor | None) -> dict[str, int]:
    """The strides of each `Strided` of that name."""
    fields = {}
    for name, tensor in tensors.items():
        fields[f"{name}.token_stride"], fields[f"{name}.head_stride"] = (
            (0, 0) if tensor is None else tensor.stride()[:2]
        )
    return fields


def call_shape_fields(
    q_latent: torch.Tensor, q_rope: torch.Tensor, out: torch.Tensor, lse: torch.Tensor | None
) -> dict[str, int]:
    """The strides and heads of a `CALL`."""
    (latent_token, latent_head, _), (rope_token, rope_head, _) = q_latent.stride(), q_rope.stride()
    (out_token, out_head, _), (lse_token, lse_head) = out.stride(), lse_strides(lse)
    per_element = 2 // q_latent.element_size()  # strides count 16 bits, even for fp8 queries
    return {
        "latent_token": latent_token // per_element,
        "latent_head": latent_head // per_element,
        "rope_token": rope_token // per_element,
        "rope_head": rope_head // per_element,
        "out_token": out_token,
        "out_head": out_head,
        "lse_token": lse_token,
        "lse_head": lse_head,
        **divisor_fields("heads", out.shape[1]),
    }
