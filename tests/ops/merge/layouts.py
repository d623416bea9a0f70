"""Copies of a tensor under other strides."""

from tests.helpers.common import nans

LAYOUTS = ("contiguous", "sliced", "transposed", "unaligned", "every other")


def laid_out(tensor, layout):
    """The same values in a view whose gaps hold NaN."""
    *outer, last = tensor.shape
    like = {"dtype": tensor.dtype, "device": tensor.device}
    match layout:
        case "contiguous":
            view = nans(*outer, last, **like)
        case "sliced":
            view = nans(*outer, last + 64, **like)[..., 64:]
        case "transposed":
            view = nans(tensor.shape[1], tensor.shape[0] + 8, *tensor.shape[2:], **like)[:, 8:].transpose(0, 1)
        case "unaligned":
            view = nans(*outer, last + 1, **like)[..., 1:]
        case "every other":
            view = nans(*outer, 2 * last, **like)[..., ::2]
    return view.copy_(tensor)
