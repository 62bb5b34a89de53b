"""Running cases in a child process, with a cap on the time and the memory of each."""

import mmap
import multiprocessing
import resource
import signal
import traceback
from collections import Counter
from pathlib import Path

SECONDS = 20
BYTES = 512 << 20


def run_capped(case, seeds):
    """Count what `case(seed)` returns, and say what went wrong for each seed that raised, crashed or met a cap."""
    context, outcomes, failures = multiprocessing.get_context("fork"), Counter(), {}
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_run, args=(case, seeds, sender), daemon=True)
        child.start()
        sender.close()
        for seed in seeds:
            seeds = seeds[1:]
            try:
                outcome, failure = receiver.recv()
            except EOFError:
                child.join()
                is_late = child.exitcode == -signal.SIGALRM
                failures[seed] = f"it took over {SECONDS} s" if is_late else f"it exited with {child.exitcode}"
                break
            if failure:
                failures[seed] = failure
            else:
                outcomes[outcome] += 1
        child.join()
        receiver.close()
    return outcomes, failures


def _run(case, seeds, sender):
    inherited = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_DATA, (inherited + BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BYTES,) * 2)
    # The default action ends the process, even in native code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_REAL, SECONDS)
        try:
            sender.send((case(seed), None))
        except Exception:
            sender.send((None, traceback.format_exc()))
