"""Emits the object that is specific to a model: its data, and a wrapper for each C function."""

from collections.abc import Iterator, Mapping, Sequence

from llvmlite import binding

from ede_compiler.c_api.layout import ALIGNMENT, Library
from ede_compiler.cross_codegen import create_target_machine
from ede_compiler.interface import C_FUNCTIONS, LOAD_FUNCTION, CFunction, Parameter
from ede_compiler.targets import CpuVariant
from ede_core.arrays import Array

_LLVM_TYPES = {"void": "void", "int": "i32", "int32_t": "i32", "int64_t": "i64", "double": "double"}

# llvmlite has an assembler only for the host, so these two x86 functions are given as machine code.
_X86_FUNCTIONS = {
    # (leaf) -> ECX << 32 | EBX
    # push rbx; mov eax, edi; xor ecx, ecx; cpuid; shl rcx, 32; mov eax, ebx; or rax, rcx; pop rbx; ret
    "ede_read_cpuid": bytes.fromhex("53 89f8 31c9 0fa2 48c1e120 89d8 4809c8 5b c3"),
    # () -> the low half of XCR0
    # xor ecx, ecx; xgetbv; ret
    "ede_read_xcr0": bytes.fromhex("31c9 0f01d0 c3"),
}


def emit_model_object(
    name: str,
    library: Library,
    kernel_symbols: Sequence[str],
    api_symbols: Mapping[str, str],
    variant: CpuVariant,
) -> bytes:
    """Return an ELF object for the baseline `variant` that exports `name`_* and holds `library`.

    kernel_symbols: the symbol of each item of `library.kernel_addresses`.
    api_symbols: the symbol of each `CFunction.kernel`.
    """
    machine = create_target_machine(variant)
    lines = [f'target triple = "{variant.triple}"', f'target datalayout = "{machine.target_data}"']
    lines += [f"declare hidden i32 @{symbol}()" for symbol in {*kernel_symbols, *api_symbols.values()}]
    lines.sort(key=lambda line: (line.startswith("declare"), line))
    lines += _define_library(library, kernel_symbols)
    lines += [_define_wrapper(f"{name}_{f.name}", "", f, api_symbols[f.kernel]) for f in C_FUNCTIONS]
    if LOAD_FUNCTION.kernel in api_symbols:
        lines.append(
            _define_wrapper("ede.load", "internal", LOAD_FUNCTION, api_symbols[LOAD_FUNCTION.kernel])
        )
        lines.append('@ede.constructor = internal global ptr @ede.load, section ".init_array", align 8')
        lines += [
            f"define hidden i64 @{symbol}() naked nounwind prologue {_format_bytes(code)} {{ unreachable }}"
            for symbol, code in _X86_FUNCTIONS.items()
        ]
    module = binding.parse_assembly("\n".join(lines))
    module.verify()
    return machine.emit_object(module)


def _define_library(library: Library, kernel_symbols: Sequence[str]) -> Iterator[str]:
    """Define each array of `library`, and `@ede.library`, its `NativeStruct` table."""
    for field, array in library._asdict().items():
        if field == "kernel_addresses":
            value = f"[{len(array)} x ptr] [{', '.join(f'ptr @{symbol}' for symbol in kernel_symbols)}]"
        else:
            value = _format_bytes(array)
        kind = "global" if field == "state" else "constant"
        yield f"@ede.{field} = internal {kind} {value}, align {ALIGNMENT}"
    entries = [
        f"{{ptr, i64}} {{ptr @ede.{field}, i64 {len(array)}}}" for field, array in library._asdict().items()
    ]
    yield f"@ede.library = internal constant [{len(entries)} x {{ptr, i64}}] [{', '.join(entries)}]"


def _define_wrapper(symbol: str, linkage: str, function: CFunction, kernel_symbol: str) -> str:
    """Define a C function that calls a kernel, which takes integers and addresses as 64-bit values."""
    return_type = _get_llvm_type(function.return_type)
    parameters = ", ".join(f"{_get_llvm_type(p.c_type)} %{p.name}" for p in function.parameters)
    body = ["%result = alloca i64", "%exception = alloca ptr"]
    arguments = ["ptr %result", "ptr %exception", "ptr @ede.library"]
    for argument in function.kernel_arguments:
        if not isinstance(argument, Parameter):
            arguments.append(f"i64 {argument}")
        elif _get_llvm_type(argument.c_type) == "i32":
            body.append(f"%{argument.name}.wide = sext i32 %{argument.name} to i64")
            arguments.append(f"i64 %{argument.name}.wide")
        else:
            arguments.append(f"{_get_llvm_type(argument.c_type)} %{argument.name}")
    body.append(f"call i32 @{kernel_symbol}({', '.join(arguments)})")
    if return_type == "void":
        body.append("ret void")
    else:  # Both targets are little-endian, so an `int` is the start of the 64-bit result.
        body += [f"%value = load {return_type}, ptr %result", f"ret {return_type} %value"]
    return "\n".join([f"define {linkage} {return_type} @{symbol}({parameters}) {{", *body, "}"])


def _get_llvm_type(c_type: str) -> str:
    return "ptr" if c_type.endswith("*") else _LLVM_TYPES[c_type]


def _format_bytes(data: bytes | Array) -> str:
    raw = data if isinstance(data, bytes) else data.tobytes()
    escaped = "\\" + raw.hex("\\") if raw else ""
    return f'[{len(raw)} x i8] c"{escaped}"'
