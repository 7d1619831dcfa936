"""Builds the image of one CPU variant, and compiles the kernels in it or reads them from the cache."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from numba import types

from ede_compiler import cross_codegen
from ede_compiler.c_api.layout import create_context_record, create_library_record
from ede_compiler.image import ImageWriter, VariantImage
from ede_compiler.interface import C_FUNCTIONS, CONTEXT_TYPE, LOAD_FUNCTION, CFunction
from ede_compiler.requests import build_context, is_writable
from ede_compiler.targets import CpuVariant
from ede_engine.native.code_store import read_entry, write_entry
from ede_engine.native.kernel_cache import compute_cache_key
from ede_engine.native.source_digest import compute_source_digest
from ede_engine.native.structs import KernelReference, NativeStruct
from ede_runtime.predictor import Predictor


def build_variant_image(
    predictor: Predictor, variant: CpuVariant, variants: Sequence[CpuVariant]
) -> VariantImage:
    """Build the image of `variant`, one of the target's `variants`, and print the compiler's progress."""
    KernelReference.address = 0  # type: ignore[assignment]  # The linker resolves it.
    kernels: dict[str, KernelReference] = {}

    def register_kernel(reference: KernelReference) -> str:
        symbol = _compute_symbol(reference, variant)
        kernels[symbol] = reference
        return symbol

    writer, context = ImageWriter(is_writable, register_kernel), build_context(predictor)
    writer.write_struct(context)
    image = writer.image
    if variant == variants[0]:
        for function in (*C_FUNCTIONS, *[LOAD_FUNCTION] * (len(variants) > 1)):
            image.api_symbols[function.kernel] = register_kernel(_get_api_kernel(function))

    image.objects = {symbol: data for symbol in kernels if (data := read_entry(symbol)) is not None}
    uncached_symbols = [symbol for symbol in kernels if symbol not in image.objects]
    for index, symbol in enumerate(uncached_symbols):
        print("progress", index, len(uncached_symbols), flush=True)
        image.objects[symbol] = cross_codegen.emit_kernel_object(
            kernels[symbol].dispatcher, kernels[symbol].argument_types, symbol
        )
        write_entry(symbol, image.objects[symbol])
        print("progress", index + 1, len(uncached_symbols), flush=True)
    return image


def _compute_symbol(reference: KernelReference, variant: CpuVariant) -> str:
    """Return a name that identifies the kernel's object. It is also the object's cache key."""
    function, type_names = reference.dispatcher.py_func, [*map(str, reference.argument_types)]
    digests = [compute_source_digest(name) for name in (function.__module__, cross_codegen.__name__)]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return "ede_" + compute_cache_key(digests, function.__qualname__, closure, type_names, variant)


def _get_api_kernel(function: CFunction) -> KernelReference:
    module_name, name = function.kernel.split(".")
    argument_types: list[Any] = [NativeStruct(create_library_record()).type]
    for argument in function.kernel_arguments:
        is_context = not isinstance(argument, int) and argument.c_type == CONTEXT_TYPE
        argument_types.append(NativeStruct(create_context_record()).type if is_context else types.int64)
    return KernelReference(
        getattr(import_module(f"ede_compiler.c_api.{module_name}"), name), tuple(argument_types)
    )
