# mypy: disable-error-code="empty-body"
"""The flag barrier, as generated code.

A rank stores the barrier's number in its own slot with release ordering, and polls the others' with acquire. All ranks
poll the same flags, so once any rank has passed a barrier, every rank can: a rank may exit right after its last call.

After a short spin a rank sleeps on a futex. If a rank is still missing when it wakes, it calls into Python, which
decides whether to keep waiting. So checks for dead ranks, the timeout and Ctrl-C cost nothing in a short wait.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from restride.caches import cached
from restride.collectives import tuning
from restride.collectives.host.structs import BARRIER_FUTEXES, CORES, ChannelState, SlotHeader
from restride.collectives.signature import CallSignature
from restride.jit import builtin, compiler, native
from restride.jit import externs as c
from restride.jit.code import BIT, I32, I64, POINTER, VOID, Code, Value, Variable
from restride.jit.externs import Object
from restride.jit.lowering import lower, name_of
from restride.jit.native import NULL, extern, local_words, macro, pointer
from restride.jit.structs import WORD, Int32
from restride.jit.target import Target, host_target

# A barrier's outcomes. MIXED: all ranks came with the same call, but with different values of `SlotHeader.route`.
PASSED, RAISED, POSTPONED, MIXED = range(4)

# The number of the futex system call, by the first part of a target's triple.
FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "loongarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_EVERYONE = (1 << 31) - 1


def slot(state: Value, sender: Value, step: Value) -> Value:
    fields = ChannelState.load(state)
    start = ChannelState.place(state, "slots").load(POINTER)
    offset: Value = sender * fields.sender_stride + (step & 1) * fields.parity_stride
    return start + offset


def load_barrier(target: Target) -> int:
    def generate() -> str:
        _generate_barrier(code := Code(), target)
        return str(code)

    return compiler.load_generated("barrier", generate, target, "barrier")


def _generate_barrier(code: Code, target: Target) -> None:
    """`barrier(state, header, may_postpone)`, called without the GIL, gives PASSED, RAISED, POSTPONED or MIXED.

    With `may_postpone` it gives POSTPONED rather than sleep. The rank's flag stays up, so it must repeat the same call.
    """
    with code.function("barrier", I64, POINTER, POINTER, I64) as (state, header, may_postpone):
        given = SlotHeader.load(header)
        words = {name: getattr(given, name) for name in (*CallSignature._fields, "route")}
        fields = ChannelState.load(state)
        step = fields.step + 1
        own = slot(state, fields.rank, step)
        for name, word in words.items():
            SlotHeader.place(own, name).store(word)
        SlotHeader.place(own, "step").atomic_store(step)
        ChannelState.place(state, "step").store(step)

        futex = ChannelState.place(state, "segment").load(POINTER) + BARRIER_FUTEXES.offset(parity=step & 1)
        core = _publish_core(state)
        polls, spins = Variable(code.word(0)), Variable(fields.spins)
        with code.forever() as passed:
            passed.when(_all_arrived(state, step))
            polls.set(polls.get() + 1)
            with code.when(polls.get().equals(tuning.CROWDED_SPINS)), code.when(_awaits_core(state, step, core)):
                spins.set(0)
            for spinning in code.cases(polls.get() < spins.get()):
                if spinning:
                    _emit_pause(code, target)
                    continue
                with code.when(may_postpone.differs(0)):
                    # The flag is already up, so wake the sleepers now: it may be long before this call is resumed.
                    _emit_wake_sleepers(futex, target)
                    ChannelState.place(state, "step").store(step - 1)
                    code.finish(code.word(POSTPONED))
                futex.atomic_store(1)
                code.statement("fence seq_cst")
                passed.when(_all_arrived(state, step))
                _emit_sleep(futex, target)
                _publish_core(state)
                passed.when(_all_arrived(state, step))
                _inspect(state)
        _emit_wake_sleepers(futex, target)

        outcome = Variable(code.word(PASSED))
        with code.loop(fields.world_size) as sender:
            theirs = SlotHeader.load(slot(state, sender, step))
            differs = {name: getattr(theirs, name).differs(word) for name, word in words.items()}
            outcome.set(differs.pop("route").select(code.word(MIXED), outcome.get()))
            with code.when(functools.reduce(operator.or_, differs.values())):
                _inspect(state)
        code.finish(outcome.get())


def _all_arrived(state: Value, step: Value) -> Value:
    code, arrived = state.code, Variable(state.code.constant(BIT, 1))
    with code.loop(ChannelState.place(state, "world_size").load()) as sender:
        arrived.set(arrived.get() & SlotHeader.place(slot(state, sender, step), "step").atomic_load().equals(step))
    return arrived.get()


def _publish_core(state: Value) -> Value:
    core = state.code.call("sched_getcpu", I32).resize(64)
    published = _core_of(state, ChannelState.place(state, "rank").load())
    with state.code.when(published.atomic_load().differs(core)):
        published.atomic_store(core)
    return core


def _awaits_core(state: Value, step: Value, core: Value) -> Value:
    """Whether a late rank last ran on this core. Spinning would then probably keep it from running."""
    code, found = state.code, Variable(state.code.constant(BIT, 0))
    with code.loop(ChannelState.place(state, "world_size").load()) as sender:
        is_late = SlotHeader.place(slot(state, sender, step), "step").atomic_load().differs(step)
        found.set(found.get() | (is_late & _core_of(state, sender).atomic_load().equals(core)))
    return found.get()


def _core_of(state: Value, rank: Value) -> Value:
    address: Value = ChannelState.place(state, "segment").load(POINTER) + CORES.offset(rank=rank)
    return address


def _inspect(state: Value) -> None:
    """Let Python look at the group, and leave the barrier if it raises."""
    code = state.code
    held = code.call("PyGILState_Ensure", I32)
    result = code.call("PyObject_CallNoArgs", POINTER, ChannelState.place(state, "inspect").load(POINTER))
    code.call("Py_DecRef", VOID, result)
    code.call("PyGILState_Release", VOID, held)
    with code.when(result.equals(0)):
        code.finish(code.word(RAISED))


def _emit_pause(code: Code, target: Target) -> None:
    if target.is_x86:
        code.call("llvm.x86.sse2.pause", VOID)
    elif target.is_aarch64:
        code.call("llvm.aarch64.isb", VOID, code.constant(I32, 15))


def _emit_sleep(futex: Value, target: Target) -> None:
    timespec = futex.code.buffer(2 * WORD)
    for position, part in enumerate(divmod(round(tuning.SLEEP_SECONDS * 1e9), 10**9)):
        (timespec + position * WORD).store(futex.code.word(part))
    _futex_call(futex, _FUTEX_WAIT, 1, timespec, target)


def _emit_wake_sleepers(futex: Value, target: Target) -> None:
    # No wake-up is lost. A sleeper stores 1 in the futex, fences, and loads the flags. This rank has stored its flag,
    # fences, and loads the futex. So the sleeper sees the flag and stays awake, or this rank sees the 1 and wakes it.
    code = futex.code
    code.statement("fence seq_cst")
    with code.when(futex.atomic_load().differs(0)), code.when(futex.atomic_update("xchg", 0).differs(0)):
        _futex_call(futex, _FUTEX_WAKE, _EVERYONE, code.constant(POINTER, 0), target)


def _futex_call(futex: Value, operation: int, value: int, timespec: Value, target: Target) -> None:
    code, number = futex.code, FUTEX_CALLS[target.triple.partition("-")[0]]
    code.call("syscall", I64, code.word(number), futex, code.word(operation), code.word(value), timespec)


# --- What native functions call: the futex operations above, the C library and Python.


# fmt: off
@extern
def process_vm_readv(pid: int, here: int, here_count: int, there: int, there_count: int, flags: int) -> int: ...
@extern
def fcntl(descriptor: int, command: int, argument: int) -> Int32: ...
@extern
def PyDict_GetItem(items: Object, key: Object) -> Object: ...
@extern
def PyGILState_Ensure() -> Int32: ...
@extern
def PyGILState_Release(held: int) -> None: ...
# fmt: on


errno = macro(lambda code: code.call("__errno_location", POINTER).load(I32))
fence = macro(lambda code: code.statement("fence seq_cst"))
prefetch_to_write = macro(lambda code, line: pointer(line).prefetch(write=True))
pause = macro(lambda code: _emit_pause(code, host_target()))
sleep = macro(lambda code, futex: _emit_sleep(pointer(futex), host_target()))
wake_sleepers = macro(lambda code, futex: _emit_wake_sleepers(pointer(futex), host_target()))


@cached
def load_builtin(function: Callable[..., Object]) -> Callable[..., Any]:
    """A native function as a builtin, optimised because a whole small collective takes about a microsecond."""
    name = name_of(function)
    entry = compiler.load_generated(name, lambda: lower(function), host_target(), name, dict(native.symbols))
    return builtin.as_builtin(entry, function.__name__)


def copy(destination: int, source: int, nbytes: int) -> None:
    if nbytes > 0 and destination != source:
        c.memcpy(destination, source, nbytes)


def call_python(function: Object, first: int, second: int, third: int, fourth: int) -> bool:
    """Called without the GIL. Gives False if the function raised."""
    held, given, result = PyGILState_Ensure(), local_words(4), 0
    given[0], given[1], given[2], given[3] = first, second, third, fourth
    for position in range(4):
        given[position] = c.PyLong_FromSsize_t(given[position])
    if given[0] and given[1] and given[2] and given[3]:
        result = c.PyObject_Vectorcall(function, given, 4, NULL)
    for position in range(4):
        c.Py_DecRef(given[position])
    c.Py_DecRef(result)
    PyGILState_Release(held)
    return result != 0
