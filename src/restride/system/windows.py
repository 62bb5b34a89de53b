"""The parts of `restride.system` that have to call Windows' own libraries."""

import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path

assert sys.platform == "win32"

_kernel, _security = ctypes.WinDLL("kernel32"), ctypes.WinDLL("advapi32")

# A process may hold several C libraries, each with a heap of its own, and a search by name takes whichever comes first.
_C_FUNCTIONS = "malloc", "calloc", "free", "memcpy", "memmove", "memset", "memcmp", "qsort"

_THIS_PROCESS, _THIS_PROCESS_TOKEN = c_void_p(-1), c_void_p(-4)
_TOKEN_USER, _FILE_OBJECT, _OWNER_AND_ACCESS_LIST = 1, 1, 0x1 | 0x4
_DENYING_ENTRY, _INHERIT_ONLY = 1, 0x8
# Write, append, delete a child, delete, change the access list, change the owner, and the generic "all" and "write".
_CHANGING_RIGHTS = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system, the administrators, and the name that stands for whoever owns the file.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-4"}


class _AccessEntry(ctypes.Structure):
    """ACCESS_ALLOWED_ACE. The account's identifier begins at `account`."""

    _fields_ = (
        ("kind", ctypes.c_uint8),
        ("flags", ctypes.c_uint8),
        ("nbytes", ctypes.c_uint16),
        ("rights", c_uint32),
        ("account", c_uint32),
    )


class _MemoryCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS."""

    _fields_ = (("nbytes", c_uint32), ("faults", c_uint32), ("peak", c_size_t), ("others", c_size_t * 7))


def runtime_symbols(libc: ctypes.CDLL) -> dict[str, int]:
    functions = {name: libc[name] for name in _C_FUNCTIONS}
    functions["sched_yield"] = _kernel.SwitchToThread
    # LLVM calls this to touch each page of a large frame in turn, which is the only way that a stack grows here.
    functions["__chkstk"] = ctypes.WinDLL("ntdll")["__chkstk"]
    return {name: c_size_t.from_buffer(function).value for name, function in functions.items()}


def peak_memory_bytes() -> int:
    counters = _MemoryCounters()
    _kernel.K32GetProcessMemoryInfo(_THIS_PROCESS, byref(counters), ctypes.sizeof(counters))
    return int(counters.peak)


def is_private(path: Path) -> bool:
    owner, access_list, descriptor = c_void_p(), c_void_p(), c_void_p()
    if error := _security.GetNamedSecurityInfoW(
        str(path), _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, byref(owner), None, byref(access_list), None, byref(descriptor)
    ):
        raise ctypes.WinError(error)
    try:
        # Without a list, as on a FAT drive, anyone may do anything.
        return bool(access_list) and {_account_name(owner), *_writers(access_list)} <= {_current_user(), *_TRUSTED}
    finally:
        _kernel.LocalFree(descriptor)


def _writers(access_list: c_void_p) -> Iterator[str]:
    found, position = ctypes.POINTER(_AccessEntry)(), 0
    while _security.GetAce(access_list, position, byref(found)):
        entry, position = found.contents, position + 1
        if entry.kind != _DENYING_ENTRY and entry.rights & _CHANGING_RIGHTS and not entry.flags & _INHERIT_ONLY:
            yield _account_name(c_void_p(ctypes.addressof(entry) + _AccessEntry.account.offset))


def _current_user() -> str:
    # `user` receives a pointer to the account's identifier, and after that the identifier itself.
    user, length = (c_void_p * 16)(), c_uint32()
    if not _security.GetTokenInformation(_THIS_PROCESS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(length)):
        raise ctypes.WinError()
    return _account_name(c_void_p(user[0]))


def _account_name(identifier: c_void_p) -> str:
    """Such as "S-1-5-18"."""
    text = ctypes.c_wchar_p()
    if not _security.ConvertSidToStringSidW(identifier, byref(text)):
        raise ctypes.WinError()
    name = str(text.value)
    _kernel.LocalFree(text)
    return name
