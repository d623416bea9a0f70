"""Lets a server on atom exchange its cache with one on the backend that vLLM would pick for the same flags.

vLLM writes the cache for both, so only the size of its blocks, and the name in NIXL's handshake, could differ.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from atom_vllm.contract import CONTRACT

logger = logging.getLogger("atom_backend")

_NIXL_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker"


def with_stock_blocks(ours: Any, select: Callable[[Any], Any]) -> Any:
    """`ours`, with the stock backend's block sizes, and with that backend as its `stock_peer`."""
    try:
        stock = ours.select_stock(select)
    except ValueError:  # no stock backend takes this layer
        return ours
    return _paired(ours, stock)


@functools.cache
def _paired(ours: Any, stock: Any) -> Any:
    members = {"stock_peer": stock}
    if all(ours.supports_block_size(getattr(size, "base", size)) for size in stock.get_supported_kernel_block_sizes()):
        members["get_supported_kernel_block_sizes"] = staticmethod(stock.get_supported_kernel_block_sizes)
    _hash_stock_names()
    logger.info("atom exchanges its cache as %s does", stock.get_name())
    return type(f"{ours.__name__}Like{stock.__name__}", (ours,), members)


@functools.cache
def _hash_stock_names() -> None:
    def wrap(stock: Any) -> Any:
        def hashed_name(self: Any) -> Any:
            real = self.attn_backends
            CONTRACT.assign(self, "attn_backends", [getattr(backend, "stock_peer", backend) for backend in real])
            try:
                return stock(self)
            finally:
                CONTRACT.assign(self, "attn_backends", real)

        return hashed_name

    CONTRACT.patch(f"{_NIXL_WORKER}:NixlBaseConnectorWorker._compat_backend_name", wrap, read_by=_NIXL_WORKER)
