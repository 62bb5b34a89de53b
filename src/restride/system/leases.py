"""Keeping a mapped file from being truncated, which would end the process that reads it with SIGBUS."""

import contextlib
import io
import signal
import sys

if sys.platform == "linux":
    import fcntl


def hold_writers(file: io.FileIO) -> bool:
    """Make whoever opens a file for writing wait until `release_writers`. False if it has a writer already.

    Linux lets only a local file's owner do this, and macOS nobody. Windows itself refuses to truncate a mapped file.
    """
    if sys.platform == "linux":
        try:
            # The holder is told of a waiting writer by a signal. SIGIO would end it, and SIGURG is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def release_writers(file: io.FileIO) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
