"""All that differs between Linux, macOS and Windows. Only the collectives, which need Linux, go around it."""

import contextlib
import ctypes
import io
import math
import mmap
import os
import signal
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from restride.system import cgroups

if sys.maxsize < 1 << 32:
    raise ImportError("restride needs a 64-bit Python, and this one is 32-bit: install the x86-64 or the ARM64 build")

if sys.platform == "win32":
    from restride.system import windows
else:
    import fcntl
    import resource

# Data that different cores write should lie this far apart. Apple's cores have lines of 128 bytes.
CORE_GAP_BYTES = 128 if sys.platform == "darwin" else 64
# Whether JITLink, LLVM's newer linker, works here. The older linker needs code with 64-bit addresses.
HAS_JIT_LINK = sys.platform != "win32"
# The collectives need its futexes and shared memory.
IS_LINUX = sys.platform == "linux"
# The advice that lets the system take pages back when it needs them, or 0. Linux has it on all CPUs, with this number.
MADV_FREE = 8 if IS_LINUX else 0
# What `kill` and a closed terminal send. Windows has SIGBREAK in place of SIGHUP.
ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]

# The C library, with errno kept for `ctypes.get_errno`.
libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None, use_errno=True)


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a `fork`."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def usable_cpus() -> int:
    """How many threads can run at once: the CPUs in the affinity mask, or fewer under a container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, cpu_quotas().values())])


def cpu_quotas() -> dict[str, float]:
    """Each limit on this process's CPU time, in CPUs. Processes that share a limit have the same key for it."""
    return cgroups.recent_quotas() if sys.platform == "linux" else {}


def runtime_symbols() -> dict[str, int]:
    """Addresses of the C functions that the linker's search by name would miss, or find in the wrong library."""
    if sys.platform == "win32":
        return windows.runtime_symbols(libc)
    return {}


def peak_memory_bytes() -> int:
    if sys.platform == "win32":
        return windows.peak_memory_bytes()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def advise_huge_pages(address: int, nbytes: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE)


def keep_freed_memory(nbytes: int) -> None:
    """Have malloc reuse blocks of up to `nbytes`, whose pages it would otherwise return and have cleared again.

    glibc does so once it has seen a block of that size freed.
    """
    if sys.platform == "linux":
        malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", libc))
        libc.free(ctypes.c_void_p(malloc(nbytes)))


def is_private(path: Path) -> bool:
    """Whether `path` is the user's own, and only the user and the system's administrators can change it."""
    if sys.platform == "win32":
        return windows.is_private(path)
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read_some(file: io.FileIO, into: memoryview, position: int) -> int:
    """Gives the number of bytes read. It may move the file's position, so threads must not share `file`."""
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [into], position)
    file.seek(position)
    return file.readinto(into)


def write_some(file: io.FileIO, content: memoryview, position: int) -> int:
    """Gives the number of bytes written. As with `read_some`, threads must not share `file`."""
    if hasattr(os, "pwrite"):
        return os.pwrite(file.fileno(), content, position)
    file.seek(position)
    return file.write(content)


def reserve_space(file: io.FileIO, nbytes: int) -> None:
    if nbytes and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, nbytes)


def start_flushing(file: io.FileIO, position: int, nbytes: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), position, nbytes, os.POSIX_FADV_DONTNEED)


def sync(file: io.FileIO) -> None:
    """Return once the contents would survive a power cut."""
    os.fsync(file.fileno())
    if sys.platform == "darwin":
        # There, fsync leaves the data in the drive's cache. Network file systems refuse this stronger request.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)


def sync_file_system(folder: Path) -> bool:
    """`sync` every file on the file system of `folder`. False where the system has no such call."""
    if sys.platform != "linux":
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if libc.syncfs(descriptor):
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(folder))
    finally:
        os.close(descriptor)
    return True
