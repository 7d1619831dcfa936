"""Redirects numba's compiler to another CPU, and turns kernels into ELF objects.

The engine fixes its vector width on import, so `install_cross_codegen` must run first, in a process of its
own. That process can compile kernels but never call one.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, codegen
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target

from ede_compiler.targets import CpuVariant


def create_target_machine(variant: CpuVariant) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(variant.triple).create_target_machine(
        variant.cpu, variant.features, opt=3, reloc="pic", codemodel="small"
    )


class _CrossCodegen(codegen.AOTCPUCodegen):
    """Optimises for `variant`, and has no execution engine."""

    def __init__(self, variant: CpuVariant) -> None:
        self._variant = variant
        super().__init__("ede", variant.cpu)

    def _init(self, llvm_module: Any) -> None:
        self._tm = create_target_machine(self._variant)
        self._target_data = self._tm.target_data
        self._data_layout = str(self._target_data)
        self._loopvect, self._opt_level = False, 0  # numba's settings for its preliminary pass

    def _create_empty_module(self, name: str) -> ir.Module:
        module = ir.Module(cgutils.normalize_ir_text(name))
        module.triple, module.data_layout = self._variant.triple, self._data_layout or ""
        return module

    def magic_tuple(self) -> tuple[str, str, str]:
        return self._variant.triple, self._variant.cpu, self._variant.features


def install_cross_codegen(variant: CpuVariant) -> None:
    """Make all later compilation in this process target `variant`."""

    def refuse_execution(context: Any, library: Any, descriptor: Any, environment: Any) -> Any:
        def raise_error(*arguments: Any) -> None:
            raise RuntimeError(f"{descriptor.qualname} was compiled for {variant.name} and cannot be called")

        library.finalize()
        return raise_error

    cpu_target.target_context._internal_codegen = _CrossCodegen(variant)
    CPUContext.get_executable = refuse_execution
    Dispatcher._insert = lambda *arguments: None  # Its table accepts only built-in functions.
    CPUContext.create_cpython_wrapper = lambda *arguments, **options: None


@global_compiler_lock
def emit_kernel_object(kernel: Any, argument_types: tuple[Any, ...], symbol: str) -> bytes:
    """Compile `kernel` to an object that defines only `symbol`, hidden, with numba's calling convention."""
    kernel._cache = NullCache()
    kernel.compile(argument_types)
    result = kernel.overloads[argument_types]
    module = result.library._final_module.clone()
    for value in (*module.functions, *module.global_variables):
        if value.name == result.fndesc.llvm_func_name:
            value.name, value.linkage, value.visibility = symbol, "external", "hidden"
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    machine = result.codegen._tm
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return machine.emit_object(module)
