"""LLVM IR in; assembly, object code or a running function out."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from restride.jit import cache
from restride.jit.lock import compile_lock
from restride.jit.target import Target

_addresses: dict[tuple[str, str], int] = {}


def assembly(ir: str, target: Target) -> str:
    with _module(ir, target) as module:
        return str(_machine(target).emit_assembly(module))


def object_code(ir: str, target: Target) -> bytes:
    with _module(ir, target) as module:
        return bytes(_machine(target).emit_object(module))


def load(ir: str, target: Target, name: str, imports: Mapping[str, int] | None = None) -> int:
    """The address of function `name` of `ir`, good until the process ends. `imports` are the symbols that it uses."""
    identity = (ir, llvm.llvm_version_info, target.triple, target.cpu, sorted(target.features))
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    with compile_lock:
        if (key, name) not in _addresses:
            compiled = cache.read(key)
            if compiled is None:
                compiled = object_code(ir, target)
                cache.write(key, compiled)
            builder = llvm.JITLibraryBuilder().add_object_img(compiled).add_current_process().export_symbol(name)
            for symbol, address in (imports or {}).items():
                builder.import_symbol(symbol, address)
            library = builder.link(_jit(), f"{key}.{name}")
            _addresses[key, name] = library[name]
            library.detach()  # or dropping it would unload the code
        return _addresses[key, name]


@contextmanager
def _module(ir: str, target: Target) -> Iterator[Any]:
    with compile_lock, llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # The generators write the code that they want. Variables only need moving from the stack into registers.
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        yield module


@functools.cache
def _machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(sorted(target.features)), opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _jit() -> Any:
    _initialize()
    return llvm.create_lljit_compiler()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
