"""Array operations for inner loops, where numba's own forms add run-time work."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def slice_from(typing_context: Any, array: Any, start: Any) -> Any:
    """Return `array[start:]` of a contiguous 1-D array, without clamping `start` to its bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        view.data, view.nitems = builder.gep(view.data, [values[1]]), builder.sub(view.nitems, values[1])
        view.shape = cgutils.pack_array(builder, [view.nitems])
        return view._getvalue()

    return array(array, types.intp), generate_code


@intrinsic
def get_item_size(typing_context: Any, array: Any) -> Any:
    """Return `array.itemsize` as a compile-time constant."""
    return types.intp(array), lambda *_: cgutils.intp_t(array.dtype.bitwidth // 8)
