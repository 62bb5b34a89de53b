"""The builtins through which Python sends and receives. A message is known by its address while it is unfinished.

`post` and `advance` give that address, or once the message is finished, the complement of its peer. They give None if
they did nothing.
"""

from typing import cast

from restride.backends.cpu.batch import Batch, clear_batch
from restride.collectives.host.entry import dense_bytes
from restride.collectives.host.packets import (
    ANY_RANK,
    AWAITS_OFFER,
    FINISHED,
    OFFER,
    Mail,
    Message,
    doorbell,
    make_progress,
    match_early_offer,
    new_message,
    release,
)
from restride.collectives.host.records import BROKEN, IDLE, RUNNING
from restride.collectives.host.system import PyDict_GetItem, fence, pause, sleep
from restride.collectives.host.windows import window_of
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep
from restride.jit.externs import Object
from restride.jit.native import address, atomic_store, local
from restride.jit.structs import Array
from restride.runtime.native.objects import DType, NumPyArray, mark_written, read, type_of

SENDS, RECEIVES, RECEIVES_FROM_ANY = range(3)
# The `effort`: how hard a call tries to finish a posted message. `post` takes a strided array only with ONLY_POSTS.
TRIES_ONCE, SPINS, ONLY_POSTS = range(3)
# The sends and recvs that one rank can have unfinished.
MAX_MESSAGES = 4096
# The stage of a recv that is posted, but not yet compared with the offers that arrived before it.
_NEW = FINISHED + 1


def post(_: Object, arguments: Array[int], count: int) -> Object:
    """`post(mail, direction, array, peer, tag, effort)`. The array and the peer may be any objects."""
    mail, batch = cast(Mail, cast(NumPyArray, arguments[0]).data), local(Batch)
    state, direction, effort = mail.state, c.PyLong_AsSsize_t(arguments[1]), c.PyLong_AsSsize_t(arguments[5])
    clear_batch(batch)
    peer = c.PyLong_AsSsize_t(arguments[3]) if type_of(arguments[3]) == c.INT else -1
    c.PyErr_Clear()
    if direction == RECEIVES_FROM_ANY:
        peer = ANY_RANK
    elif peer == state.rank or not 0 <= peer < state.world_size:
        return close_arena(batch, 0)
    tag = c.PyLong_AsSsize_t(arguments[4])
    array = read(batch, arguments[2], direction != SENDS)
    is_dense, dtype = dense_bytes(array) >= 0, PyDict_GetItem(mail.dtypes, array.dtype) if array else 0
    if not dtype or not (is_dense or effort == ONLY_POSTS):
        return close_arena(batch, 0)
    if mail.status != IDLE or state.closed or mail.posted == MAX_MESSAGES:
        return close_arena(batch, 0)
    if direction != SENDS and state.counts_versions and not mark_written(batch, array):
        return close_arena(batch, 0)

    message, size = new_message(mail), 1
    for dim in range(array.rank):
        size *= array.shape[dim]
    message.stage, message.peer = OFFER if direction == SENDS else _NEW, peer
    message.data, message.nbytes = array.data if is_dense else 0, size * cast(DType, array.dtype).itemsize
    offer, window = message.offer, window_of(state, message.data, message.nbytes)
    offer.name, offer.tag, offer.dtype, offer.count = address(message), tag, c.PyLong_AsSsize_t(dtype), size
    offer.data, offer.window = message.data, window.number if window else 0
    offer.offset = message.data - window.start if window else 0
    offer.refusals = 0 if peer == ANY_RANK else mail.links[peer].refusals
    mail.posted += 1
    result = c.PyLong_FromSsize_t(address(message)) if effort == ONLY_POSTS else _advance(mail, message, effort)
    return close_arena(batch, keep(batch, result))


def advance(_: Object, arguments: Array[int], count: int) -> Object:
    """`advance(mail, message, effort)` moves all messages on. After it spins in vain, `doze` may follow."""
    mail = cast(Mail, cast(NumPyArray, arguments[0]).data)
    if mail.status != IDLE or mail.state.closed:
        c.Py_IncRef(c.NONE)
        return c.NONE
    return _advance(mail, cast(Message, c.PyLong_AsSsize_t(arguments[1])), c.PyLong_AsSsize_t(arguments[2]))


def doze(_: Object, arguments: Array[int], count: int) -> Object:
    """`doze(doorbell)` sleeps until a packet comes or goes, or for a while."""
    bell = c.PyLong_AsSsize_t(arguments[0])
    thread = c.PyEval_SaveThread()
    sleep(bell)
    c.PyEval_RestoreThread(thread)
    c.Py_IncRef(c.NONE)
    return c.NONE


def _advance(mail: Mail, message: Message, effort: int) -> Object:
    mail.status, going, polls = RUNNING, True, 0
    thread = c.PyEval_SaveThread()
    if message.stage == _NEW:
        message.stage = AWAITS_OFFER
        going = match_early_offer(mail, message)
    while going and message.stage != FINISHED:
        is_last = effort == SPINS and polls >= mail.state.spins
        if is_last:
            # With the fence in `wake_sleepers`: either this pass sees a packet, or its emitter sees the bell.
            atomic_store(doorbell(mail, mail.state.rank), 1)
            fence()
        mail.has_moved = False
        going = make_progress(mail)
        if effort != SPINS or (is_last and not mail.has_moved):
            break
        polls = 0 if mail.has_moved else polls + 1
        if polls:
            pause()
    c.PyEval_RestoreThread(thread)
    mail.status = IDLE if going else BROKEN
    if not going or message.stage != FINISHED:
        return c.PyLong_FromSsize_t(address(message)) if going else 0
    mail.posted -= 1
    release(mail, message)
    return c.PyLong_FromSsize_t(-1 - message.peer)
