"""Spares Triton's interpreter some needless chores, which take over half of its time on our kernels."""

import dataclasses
import functools
import gc


def _share_shapes():
    """Every value would otherwise check and wrap its shape anew."""
    from triton.language import block_type, tensor

    set_up_block, set_up_tensor, blocks, tensors = block_type.__init__, tensor.__init__, {}, {}

    def set_up_block_once(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key not in blocks:
            set_up_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def set_up_tensor_once(self, handle, type):
        if type.name not in tensors:
            set_up_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    block_type.__init__, tensor.__init__ = set_up_block_once, set_up_tensor_once


@functools.cache
def speed_up():
    """Call after TRITON_INTERPRET is set. No arithmetic changes."""
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    numpy_dtype, numpy_dtypes, patched_modules = interpreter._get_np_dtype, {}, {}

    def patch_once_a_launch(function):  # and not at every call of a device function
        module = function.__globals__["__name__"]
        if module not in patched_modules:
            patched_modules[module] = patch_language(function)
        return patched_modules[module]

    def launch_unpatched(*args, **kwargs):
        patched_modules.clear()
        return launch(*args, **kwargs)

    def remembered_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once_a_launch, launch_unpatched
    interpreter._get_np_dtype = remembered_numpy_dtype
    _share_shapes()

    # It works out whether each integer operation overflows, and outside its debug mode ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    gc.set_threshold(50_000)  # its many small objects would set off scans of all that an engine has imported
