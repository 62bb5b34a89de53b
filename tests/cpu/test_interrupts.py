"""Ctrl-C at any step of a first compile raises KeyboardInterrupt, leaves no lock held, and the call then works."""

import textwrap

import pytest

from support.processes import run_python

COMMON = """
    import ctypes, itertools, os, signal, sys, tempfile, threading, traceback
    import numpy as np, restride
    from restride.jit import compiler
    from restride.jit.target import Target, host_target

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    IR = "define i64 @answer() {{ ret i64 {} }}"

    def copy(number=0):
        array = np.arange(600).reshape(20, 30)
        assert np.array_equal(restride.permute_copy(array, (1, 0)), array.T)

    def load(number):
        address = compiler.load_generated(str(number), lambda: IR.format(number), host_target(), "answer")
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == number

    def ptx(number):
        text = compiler.cached_assembly(IR.format(number), Target("nvptx64-nvidia-cuda", "sm_80"))
        assert f" {number};" in text.decode()

    def export(number):
        assert compiler.object_code(IR.format(number), Target("riscv32-none-elf", "generic-rv32"))[1:4] == b"ELF"

    def is_interrupted(call, *arguments):
        try:
            call(*arguments)
        except KeyboardInterrupt:
            return True
        return False

    def check_recovery(call, number):
        # Another thread would wait for any lock that this one still holds.
        ended = []
        other = threading.Thread(target=lambda: ended.append((call(number), export(0))), daemon=True)
        other.start()
        other.join(100)
        assert ended
        call(number)

    def in_a_child(check, *arguments):
        if (child := os.fork()) == 0:
            try:
                os._exit(check(*arguments))
            except BaseException:
                traceback.print_exc()
                os._exit(2)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 1), (status, arguments)
        return bool(status)
"""


def run(source, folder, *arguments):
    return run_python(textwrap.dedent(COMMON) + textwrap.dedent(source), *arguments, RESTRIDE_CACHE_DIR=folder)


@pytest.mark.parametrize("hook", ["settrace", "setprofile"])
def test_an_exception_at_every_step_of_the_calling_thread(hook, tmp_path):
    source = """
        install = getattr(sys, sys.argv[1])

        def interrupt(call, step, number):
            events, raised = itertools.count(), []

            def trace(frame, event, argument):
                if next(events) == step:
                    raised.append(True)
                    raise KeyboardInterrupt
                return trace

            def traced():
                install(trace)
                call(number)
                install(None)

            assert is_interrupted(traced) == bool(raised), step
            check_recovery(call, number)
            return bool(raised)

        for call in (load, ptx, export):
            call(0)
            steps = next(step for step in itertools.count() if not interrupt(call, step, 1 + step))
            assert steps > 10
    """
    run(source, tmp_path, hook)


def test_a_signal_at_every_call_into_llvm(tmp_path):
    source = """
        import llvmlite.binding as llvm

        def interrupt(call, step, number):
            events, sent = itertools.count(), []

            def send():
                if next(events) == step:
                    sent.append(True)
                    os.kill(os.getpid(), signal.SIGINT)

            llvm.ffi.register_lock_callback(send, send)
            assert is_interrupted(call, number) == bool(sent), step
            llvm.ffi.unregister_lock_callback(send, send)
            check_recovery(call, number)
            return bool(sent)

        for call in (load, ptx, export):
            call(0)
            steps = next(step for step in itertools.count() if not interrupt(call, step, 1 + step))
            assert steps > 30
    """
    run(source, tmp_path)


def test_signals_during_the_first_copy_of_a_process(tmp_path):
    """Audit events mark the imports, the look-ups in LLVM's library and the steps of the disk cache."""
    source = """
        def interrupt(kind, step):
            os.environ["RESTRIDE_CACHE_DIR"] = tempfile.mkdtemp(dir=sys.argv[1])
            events, sent = itertools.count(), []

            def send(event, arguments):
                if f"{event} {arguments[:1]}".startswith(kind) and next(events) == step:
                    sent.append(True)
                    os.kill(os.getpid(), signal.SIGINT)

            sys.addaudithook(send)
            assert is_interrupted(lambda: (copy(), load(1))) and sent
            check_recovery(copy, 0)
            assert sys.modules["llvmlite.binding"].ffi  # a second import of a package would lack its submodules
            return True

        assert "llvmlite" not in sys.modules
        for kind, steps in {
            "import ('llvmlite": (0, 8), "import ('restride": (0, 8), "ctypes.dlsym": (100,),
            "os.scandir": (0,), "os.mkdir": (0,), "os.rename": (0, 2),
        }.items():
            for step in steps:
                in_a_child(interrupt, kind, step)
    """
    run(source, tmp_path, tmp_path)


def test_a_second_interrupt_leaves_a_process_that_can_fork_and_exit(tmp_path):
    source = """
        import llvmlite.binding as llvm
        caught, once = threading.Event(), iter([True])

        def interrupt_until_caught():
            if next(once, False):
                while not caught.wait(0.01):
                    os.kill(os.getpid(), signal.SIGINT)

        def interrupt(number, frame):
            if frame.f_globals["__name__"].startswith("restride"):
                raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt)
        llvm.ffi.register_lock_callback(interrupt_until_caught, int)
        assert is_interrupted(export, 1)
        caught.set()
        in_a_child(lambda: check_recovery(load, 1) or 0)
        check_recovery(load, 1)
    """
    run(source, tmp_path)


@pytest.mark.parametrize(
    "source",
    [
        "threading.stack_size(1 << 16); copy(); assert threading.stack_size() == 1 << 16",
        "import atexit; atexit.register(os._exit, 1); atexit.register(lambda: os._exit(copy() or 0))",
        """
        def refuse(*arguments):
            raise RuntimeError("can't start new thread")

        sys.modules["_thread"].start_new_thread = refuse
        copy()
        """,
    ],
    ids=["small stacks", "at exit", "no threads"],
)
def test_compiling_asks_nothing_of_the_programs_threads(source, tmp_path):
    run(source, tmp_path)
