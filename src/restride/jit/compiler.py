"""LLVM IR in; assembly, object code or a running function out.

Every use of llvmlite, from its import to the freeing of its objects, lies within an `uninterrupted` call.
"""

import hashlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from restride import system
from restride.caches import cached
from restride.jit import cache, sources
from restride.jit.target import Target, llvm
from restride.locks import uninterrupted

_addresses: dict[Hashable, int] = {}
_machines: dict[tuple[Target, int], Any] = {}
_linker: Any = None
# LLVM never takes a library's name twice, even after a link that failed.
_library_numbers = itertools.count()


@uninterrupted
def assembly(ir: str, target: Target) -> str:
    machine = _machine(target, 2)
    with _module(ir, machine) as module:
        return str(machine.emit_assembly(module))


@uninterrupted
def cached_assembly(ir: str, target: Target) -> bytes:
    key = _key(("assembly", ir), target)
    text = cache.read(key)
    if text is None:
        text = assembly(ir, target).encode()
        cache.write(key, text)
    return text


@uninterrupted
def object_code(ir: str, target: Target, speed: int = 2) -> bytes:
    machine = _machine(target, speed)
    with _module(ir, machine) as module:
        return bytes(machine.emit_object(module))


def load(ir: str, target: Target, name: str, imports: Mapping[str, int] | None = None) -> int:
    """The address of function `name` of `ir`, good until the process ends.

    `imports` are the symbols that it uses, other than the process's own, such as Python's C API and `memcpy`.
    """
    return _load(hashlib.sha256(ir.encode()).digest(), lambda: ir, target, name, imports or {}, 2)


def load_generated(
    identity: str,
    generate: Callable[[], str] | None,
    target: Target,
    name: str,
    imports: Mapping[str, int] | None = None,
    *,
    speed: int = 2,
) -> int:
    """`load(generate(), ...)`, without calling `generate` if this process or an earlier one has compiled its IR.

    `identity` must spell out all that the IR depends on, other than `target`, Python's build and restride's source.
    `generate` is called `uninterrupted`. `speed` is LLVM's level of optimisation for code generation, from 0 to 3.
    Without `generate`, it gives 0 for code that has not been compiled.
    """
    if speed not in range(4):
        raise ValueError(f"speed={speed!r} is unknown: expected 0, 1, 2 or 3")
    python = (sys.version, getattr(sys, "abiflags", ""))
    origin = (identity, name, python, sources.fingerprint())
    return _load(origin, generate, target, name, imports or {}, speed, may_save=sources.are_unchanged)


def _load(
    origin: Hashable,
    generate: Callable[[], str] | None,
    target: Target,
    name: str,
    imports: Mapping[str, int],
    speed: int,
    may_save: Callable[[], bool] = lambda: True,
) -> int:
    function = (origin, speed, target, name, frozenset(imports.items()))

    @uninterrupted
    def load_once() -> int:
        if function not in _addresses:
            key = _key((origin, speed), target)
            compiled = cache.read(key)
            if compiled is None:
                if generate is None:
                    return 0
                compiled = object_code(generate(), target, speed)
                if may_save():
                    cache.write(key, compiled)
            _addresses[function] = _link(compiled, name, imports)
        return _addresses[function]

    if address := _addresses.get(function):
        return address
    # Starting a thread takes longer than finding that there is nothing to load.
    return load_once() if generate or cache.has(_key((origin, speed), target)) else 0


def _key(origin: Hashable, target: Target) -> str:
    """The name in the disk cache of what `origin` compiles to."""
    return hashlib.sha256(repr(origin).encode() + _facts_of(target)).hexdigest()


@cached
@uninterrupted
def _facts_of(target: Target) -> bytes:
    return repr((llvm().llvm_version_info, target.triple, target.cpu, sorted(target.features))).encode()


def _link(compiled: bytes, name: str, imports: Mapping[str, int]) -> int:
    global _linker
    if _linker is None:
        llvm().initialize_native_target()
        # Code reaches its constants by 32-bit offsets. JITLink puts both in one mapping; the older linker maps each
        # section by itself, and aborts if they land over 2 GB apart.
        _linker = llvm().create_lljit_compiler(use_jit_link=system.HAS_JIT_LINK)
    builder = llvm().JITLibraryBuilder().add_object_img(compiled).add_current_process().export_symbol(name)
    for symbol, address in {**system.runtime_symbols(), **imports}.items():
        builder.import_symbol(symbol, address)
    library = builder.link(_linker, f"{name}.{next(_library_numbers)}")
    library.detach()  # or dropping it would unload the code
    return int(library[name])


@contextmanager
def _module(ir: str, machine: Any) -> Iterator[Any]:
    with llvm().create_context() as context, llvm().parse_assembly(ir, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The generators write the code that they want. Variables only need moving from the stack into registers.
        with (
            llvm().create_pipeline_tuning_options() as options,
            llvm().create_pass_builder(machine, options) as builder,
            llvm().create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        yield module


def _machine(target: Target, speed: int) -> Any:
    if (target, speed) not in _machines:
        if target.triple == llvm().get_process_triple():
            llvm().initialize_native_target()
            llvm().initialize_native_asmprinter()
        else:
            llvm().initialize_all_targets()
            llvm().initialize_all_asmprinters()
        # Windows has no JITLink, so its code takes 64-bit addresses, and its sections may land anywhere.
        reloc, model = ("static", "jitdefault") if "windows" in target.triple else ("pic", "small")
        family, features = llvm().Target.from_triple(target.triple), ",".join(sorted(target.features))
        _machines[target, speed] = family.create_target_machine(target.cpu, features, speed, reloc, model)
    return _machines[target, speed]
