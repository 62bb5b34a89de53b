"""The memory and the Python objects that a builtin holds until it returns."""

from typing import Annotated, cast

from restride.jit import externs as c
from restride.jit.externs import Object
from restride.jit.native import NULL, address, round_up
from restride.jit.structs import WORD, Array, Inline, Struct

# Enough for a small copy to need no malloc.
_FIRST_WORDS = 512
_CHUNK_BYTES = 64 << 10


class _ArenaNode(Struct):
    next: "_ArenaNode"
    item: Object


class Arena(Struct):
    free: int
    end: int
    chunks: _ArenaNode
    kept: _ArenaNode
    memory: Annotated[Array[int], Inline(_FIRST_WORDS)]


def clear_arena(arena: Arena) -> None:
    arena.chunks, arena.kept = NULL, NULL
    arena.free, arena.end = address(arena.memory), address(arena.memory) + _FIRST_WORDS * WORD


def close_arena(arena: Arena, result: Object) -> Object:
    """Free everything, and give the builtin's return value: `result`, or for 0, None unless an exception is set."""
    if not result and not c.PyErr_Occurred():
        result = c.NONE
    if arena.kept and arena.kept.item == result:
        arena.kept = arena.kept.next
    else:
        c.Py_IncRef(result)
    while arena.kept:
        c.Py_DecRef(arena.kept.item)
        arena.kept = arena.kept.next
    while arena.chunks:
        chunk, arena.chunks = arena.chunks, arena.chunks.next
        c.free(address(chunk))
    return result


def reserve(arena: Arena, nbytes: int) -> int:
    """Memory that lasts until the arena is closed."""
    nbytes = round_up(nbytes, WORD)
    if arena.free + nbytes > arena.end:
        size = max(nbytes + _ArenaNode.NBYTES, _CHUNK_BYTES)
        chunk = cast(_ArenaNode, c.malloc(size))
        if not chunk:
            return c.PyErr_NoMemory()
        chunk.next, arena.chunks = arena.chunks, chunk
        arena.free, arena.end = address(chunk) + _ArenaNode.NBYTES, address(chunk) + size
    arena.free += nbytes
    return arena.free - nbytes


def keep(arena: Arena, item: Object) -> Object:
    """Take over a new reference, which may be 0, until the arena is closed."""
    link = cast(_ArenaNode, arena.free)
    if item and arena.free + _ArenaNode.NBYTES <= arena.end:
        arena.free += _ArenaNode.NBYTES
    else:
        link = cast(_ArenaNode, reserve(arena, _ArenaNode.NBYTES) if item else 0)
    if not link:
        c.Py_DecRef(item)
        return 0
    link.next, link.item, arena.kept = arena.kept, item, link
    return item
