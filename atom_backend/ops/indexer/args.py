"""The checked arguments of one call, as both tiers of kernels take them."""

from dataclasses import dataclass

import torch

HEAD_DIM = 128
KEY_BYTES = HEAD_DIM + 4  # its e4m3 codes, and a float32 scale
MAX_HEADS = 128
MAX_K = 4096  # as for `topk_transform`
MAX_WIDTH = 2**25  # a row of scores must fit the scratch


@dataclass(frozen=True)
class IndexerCall:
    """The fields are `index_topk`'s arguments, but for those with a comment."""

    q: torch.Tensor
    weights: torch.Tensor
    k_cache: torch.Tensor
    block_table: torch.Tensor
    lengths: torch.Tensor
    k: int
    requests: int  # the length of `table_rows`, or else from `cu_seqlens_q`, or else the block table's height
    cu_seqlens_q: torch.Tensor | None
    max_seqlen_q: int  # every request's tokens without `cu_seqlens_q`; with it, a hint that no result may depend on
    table_rows: torch.Tensor | None
    q_rows: torch.Tensor | None
    table_height: int  # a request whose row is not below this sees no key
    width: int  # the most keys that a token can see: no more than `max_length` and both tables cover
    page_table: torch.Tensor | None
    page_size: int | None
    out: torch.Tensor
    raw_out: torch.Tensor | None
    scores_out: torch.Tensor | None
    workspace: torch.Tensor | None

    @property
    def tokens(self) -> int:
        return self.lengths.shape[0]

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def keys_per_page(self) -> int:
        return self.k_cache.shape[1]
