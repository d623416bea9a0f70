"""Makes Triton's interpreter refuse any access outside a kernel's tensors, and any launch that does not end."""

import numpy as np
import torch
from triton.runtime import interpreter

_MOST_ACCESSES = 20_000  # of one launch; small inputs need a few hundred


def check_accesses(monkeypatch):
    builder, launch = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    load, store = builder.create_masked_load, builder.create_masked_store
    starts = ends = accesses = None

    def checked_launch(self, *args, **kwargs):
        nonlocal starts, ends, accesses
        storages = [each.untyped_storage() for each in args if isinstance(each, torch.Tensor)]
        spans = sorted({(0, 0), *((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)})
        (starts, ends), accesses = np.array(spans, dtype=np.uint64).T, 0
        return launch(self, *args, **kwargs)

    def check(pointers, mask):
        nonlocal accesses
        accesses += 1
        assert accesses <= _MOST_ACCESSES, "the kernel does not end"
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        assert (addresses < ends[starts.searchsorted(addresses, "right") - 1]).all(), "an access is out of bounds"

    def checked_load(self, pointers, mask, *args, **kwargs):
        check(pointers, mask)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        check(pointers, mask)
        return store(self, pointers, value, mask, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", checked_launch)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
