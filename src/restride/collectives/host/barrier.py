"""The flag barrier, as generated code.

A rank writes the barrier's number into its own slot with release, and reads the others' with acquire. One flag serves
all listeners, so once any rank has passed a barrier, every rank can: a rank may leave straight after its last call.

After a short spin a rank sleeps on a futex. Whenever it wakes in vain it calls into Python, which decides whether to
go on waiting. So dead ranks, the timeout and Ctrl-C cost nothing until a wait is already long.
"""

import functools
import operator

from restride.collectives import tuning
from restride.collectives.calls import Call
from restride.collectives.host.records import State
from restride.collectives.host.tables import BELLS, CORES, Header
from restride.jit import compiler
from restride.jit.code import BIT, I32, I64, POINTER, VOID, Code, Value, Variable
from restride.jit.structs import WORD
from restride.jit.target import Target

# A barrier's outcomes. MIXED: all ranks came with the same call, but with different values of `Header.route`.
PASSED, RAISED, POSTPONED, MIXED = range(4)

# The number of the futex system call, by the first part of a target's triple.
FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "loongarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_EVERYONE = (1 << 31) - 1


def slot(state: Value, emitter: Value, step: Value) -> Value:
    fields = State.load(state)
    start = State.place(state, "slots").load(POINTER)
    offset: Value = emitter * fields.emitter_stride + (step & 1) * fields.parity_stride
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
        given = Header.load(header)
        words = {name: getattr(given, name) for name in (*Call._fields, "route")}
        fields = State.load(state)
        step = fields.step + 1
        own = slot(state, fields.rank, step)
        for name, word in words.items():
            Header.place(own, name).store(word)
        Header.place(own, "step").atomic_store(step)
        State.place(state, "step").store(step)

        bell = State.place(state, "segment").load(POINTER) + BELLS.offset(parity=step & 1)
        core = _publish_core(state)
        polls, spins = Variable(code.word(0)), Variable(fields.spins)
        with code.forever() as passed:
            passed.when(_all_arrived(state, step))
            polls.set(polls.get() + 1)
            with code.when(polls.get().equals(tuning.CROWDED_SPINS)), code.when(_awaits_core(state, step, core)):
                spins.set(0)
            for spinning in code.cases(polls.get() < spins.get()):
                if spinning:
                    pause(code, target)
                    continue
                with code.when(may_postpone.differs(0)):
                    # Ranks that sleep must not depend on the thread that will take the call up again.
                    wake_sleepers(bell, target)
                    State.place(state, "step").store(step - 1)
                    code.finish(code.word(POSTPONED))
                bell.atomic_store(1)
                code.statement("fence seq_cst")
                passed.when(_all_arrived(state, step))
                sleep(bell, target)
                _publish_core(state)
                passed.when(_all_arrived(state, step))
                _inspect(state)
        wake_sleepers(bell, target)

        outcome = Variable(code.word(PASSED))
        with code.loop(fields.world_size) as emitter:
            theirs = Header.load(slot(state, emitter, step))
            differs = {name: getattr(theirs, name).differs(word) for name, word in words.items()}
            outcome.set(differs.pop("route").select(code.word(MIXED), outcome.get()))
            with code.when(functools.reduce(operator.or_, differs.values())):
                _inspect(state)
        code.finish(outcome.get())


def _all_arrived(state: Value, step: Value) -> Value:
    code, arrived = state.code, Variable(state.code.constant(BIT, 1))
    with code.loop(State.place(state, "world_size").load()) as emitter:
        arrived.set(arrived.get() & Header.place(slot(state, emitter, step), "step").atomic_load().equals(step))
    return arrived.get()


def _publish_core(state: Value) -> Value:
    core = state.code.call("sched_getcpu", I32).resize(64)
    published = _core_of(state, State.place(state, "rank").load())
    with state.code.when(published.atomic_load().differs(core)):
        published.atomic_store(core)
    return core


def _awaits_core(state: Value, step: Value, core: Value) -> Value:
    """Whether a rank that is late last ran on this core, and so is probably waiting for it."""
    code, found = state.code, Variable(state.code.constant(BIT, 0))
    with code.loop(State.place(state, "world_size").load()) as emitter:
        is_late = Header.place(slot(state, emitter, step), "step").atomic_load().differs(step)
        found.set(found.get() | (is_late & _core_of(state, emitter).atomic_load().equals(core)))
    return found.get()


def _core_of(state: Value, rank: Value) -> Value:
    address: Value = State.place(state, "segment").load(POINTER) + CORES.offset(rank=rank)
    return address


def _inspect(state: Value) -> None:
    """Let Python look at the group, and leave the barrier if it raises."""
    code = state.code
    held = code.call("PyGILState_Ensure", I32)
    result = code.call("PyObject_CallNoArgs", POINTER, State.place(state, "inspect").load(POINTER))
    code.call("Py_DecRef", VOID, result)
    code.call("PyGILState_Release", VOID, held)
    with code.when(result.equals(0)):
        code.finish(code.word(RAISED))


def pause(code: Code, target: Target) -> None:
    if target.is_x86:
        code.call("llvm.x86.sse2.pause", VOID)
    elif target.is_aarch64:
        code.call("llvm.aarch64.isb", VOID, code.constant(I32, 15))


def sleep(bell: Value, target: Target) -> None:
    timespec = bell.code.buffer(2 * WORD)
    for position, part in enumerate(divmod(round(tuning.SLEEP_SECONDS * 1e9), 10**9)):
        (timespec + position * WORD).store(bell.code.word(part))
    _futex(bell, _FUTEX_WAIT, 1, timespec, target)


def wake_sleepers(bell: Value, target: Target) -> None:
    # A rank sets the bell and fences before it sleeps. So either it sees this rank's flag, or this rank sees the bell.
    code = bell.code
    code.statement("fence seq_cst")
    with code.when(bell.atomic_load().differs(0)), code.when(bell.atomic_update("xchg", 0).differs(0)):
        _futex(bell, _FUTEX_WAKE, _EVERYONE, code.constant(POINTER, 0), target)


def _futex(bell: Value, operation: int, value: int, timespec: Value, target: Target) -> None:
    code, number = bell.code, FUTEX_CALLS[target.triple.partition("-")[0]]
    code.call("syscall", I64, code.word(number), bell, code.word(operation), code.word(value), timespec)
