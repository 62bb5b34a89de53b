"""A group's calls on CUDA arrays: the buffers that ranks share through CUDA IPC, launches, and failures.

A call only queues a kernel, so what goes wrong in it is raised by a later call.
"""

import ctypes
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from restride.arrays.operand import Operand
from restride.backends.cuda import driver, tuning
from restride.backends.cuda.driver import DriverError, call
from restride.backends.cuda.problem import Launch
from restride.backends.cuda.queue import queue_for
from restride.backends.cuda.tuning import VECTOR
from restride.caches import cached
from restride.collectives.arguments import NormArguments, is_on_gpu
from restride.collectives.cuda.kernels import (
    BLOCKS,
    INBOX_BYTES,
    LATE,
    MAX_RANKS,
    OURS,
    REPORTS,
    SWEEP_BYTES,
    THEIRS,
    TIMEOUT,
    AllReduce,
    AllReduceRmsNorm,
    DeviceTables,
)
from restride.collectives.errors import CollectiveError, lateness
from restride.collectives.host.channel import Channel
from restride.collectives.signature import TWO_SHOT_BIT, CallSignature, NormOptions, mismatch
from restride.formats import FLOAT32, FORMATS
from restride.jit.structs import WORD
from restride.layout.rounding import ceil_div
from restride.runtime.execute import copy_between, snapshot

# By the least number of ranks: the size from which `auto` takes two-shot, which has one more barrier but sends less.
_TWO_SHOT_BYTES = {1: math.inf, 3: 512 << 10, 5: 256 << 10}
# How often the host looks for dead ranks, so as to release a kernel that waits for one.
_WATCH_SECONDS = 0.1
# How long `close` lets a queued all-reduce wait for the other ranks.
_CLOSING_SECONDS = 10.0
_FOREVER_NANOSECONDS = 1 << 62

# Buffers of closed groups. Freeing one is undefined until every other rank has let go of it.
_retired: list[tuple[driver.CudaDevice, int, int]] = []


class DeviceReducer:
    """The first all-reduce sets the buffers up, on its array's device, and so waits for all ranks."""

    def __init__(self, host: Channel) -> None:
        self._host, self._state = host, host.state
        self._tables = DeviceTables.of(host.world_size)
        self._device_name: str | None = None
        # Every rank's buffer as this process addresses it, and the words that the kernel shares with the host.
        self._buffers: dict[int, int] = {}
        self._words = np.zeros(REPORTS.stop // WORD, np.int64)
        self._words_lock = threading.Lock()
        self._words_on_device = 0
        # The error message, once the thread that runs `_watch` has found ranks that are gone.
        self._losses = ""
        self._has_failed = False
        self._closed = threading.Event()
        self._last_stream: int | None = None
        self._last_launch: Any = None
        self._launch_for, self._norm_launch_for = cached(self._bind_all_reduce), cached(self._bind_norm)

    def all_reduce(self, operand: Operand, op: str, algorithm: str) -> None:
        shape, _, dtype, _ = operand.description
        self._admit(operand)
        dense = _densified(operand)
        self._launch([dense], lambda: [self._launch_for(self._state.refusals, dtype, op, algorithm, math.prod(shape))])
        if dense is not operand:
            copy_between(dense, operand)

    def all_reduce_rms_norm(self, norm: NormArguments, algorithm: str) -> None:
        x, given = norm.x, norm.global_scale
        for operand in filter(None, norm[:4]):
            self._admit(operand)
        shape, _, dtype, _ = x.description
        inputs = {"residual": norm.residual, "weight": norm.weight, "bias": norm.bias}
        arrays = {name: _densified(operand) for name, operand in inputs.items() if operand}
        outs = dict(zip(("out", "scales", "global_scale"), norm.outs))
        for name, out in outs.items():
            is_direct = _is_dense(out) and not x.adapter.may_overlap(x, out)
            arrays[name] = out if is_direct else x.adapter.allocate(x, out.description.shape, out.description.dtype)
        source, words = "none", {}
        if given and not is_on_gpu(given):
            source, words["given"] = "number", given.to_numpy().view(np.int32).item()
        elif given:
            source, arrays["given"] = "array", given
            is_apart = not any(x.adapter.may_overlap(given, array) for array in (norm.residual, *norm.outs))
            if given.description.dtype != FLOAT32 or not (_is_dense(given) and is_apart):
                arrays["given"] = x.adapter.allocate(x, given.description.shape, FLOAT32)
                copy_between(given, arrays["given"])
        elif "global_scale" in outs:
            source, arrays["amaxes"] = "unknown", x.adapter.allocate(x, (BLOCKS,), FLOAT32)
        words |= {name: array.address for name, array in arrays.items()}
        made = self._state.refusals, dtype, norm.options, source, algorithm, math.prod(shape), shape[-1]
        self._launch([_densified(x), *arrays.values()], lambda: self._norm_launch_for(*made, tuple(words.items())))
        for name, destination in {"residual": norm.residual, **outs}.items():
            if arrays[name] is not destination:
                copy_between(arrays[name], destination)

    def _admit(self, operand: Operand) -> None:
        _, _, dtype, device = operand.description
        if self._host.world_size > MAX_RANKS:
            raise ValueError(f"x is on {device} in a group of {self._host.world_size} ranks: expected 1 to {MAX_RANKS}")
        if not dtype.isnative:
            raise TypeError(f"x is on {device} with the byte-swapped dtype {dtype}: expected the native order")
        if device != (self._device_name or device):
            raise ValueError(f"x is on {device}: expected {self._device_name}, like this rank's first CUDA array")
        self.check()

    def _launch(self, dense: list[Operand], bind: Callable[[], list[Launch]]) -> None:
        """Make the launches that `bind` gives.

        `dense` are all of its arrays, and the first is the one that is reduced.
        """
        device = dense[0].description.device
        with driver.in_order(driver.device_named(device), [array.handle for array in dense]) as stream:
            is_captured = driver.is_capturing(stream)
            if self._device_name is None:
                if is_captured:
                    raise RuntimeError("a group's first CUDA all_reduce cannot be captured: make one before the graph")
                self._set_up(device)
            launches = [each._replace(source=dense[0].address, destination=self._words_on_device) for each in bind()]
            # Two calls must not run at once, even on different streams. In a graph that is up to the caller.
            if not is_captured and self._last_stream not in (None, stream):
                call("cuStreamWaitEvent", stream, self._last_launch, 0)
            queue_for(device, None).submit_planned(stream, launches)
            if not is_captured:
                call("cuEventRecord", self._last_launch, stream)
                self._last_stream = stream

    def check(self) -> None:
        """Raise what the kernels or the watcher have found so far."""
        if problem := self._report() or self._losses:
            self._has_failed = True
            raise CollectiveError(problem)

    def close(self) -> None:
        """Waits for this device's queued work, because that may use the buffers. Raises if an all-reduce failed."""
        if self._closed.is_set() or self._device_name is None:
            return
        self._closed.set()
        self._limit_waits(0 if self._has_failed else _CLOSING_SECONDS)
        device = driver.device_named(self._device_name)
        # After a fault the context refuses every call, and its memory goes with the process.
        problem = None
        with suppress(DriverError), device:
            call("cuCtxSynchronize")
            problem = None if self._has_failed else self._report()
            self._release(device)
        if problem:
            raise CollectiveError(f"a CUDA all_reduce did not finish: {problem}")

    def _set_up(self, device_name: str) -> None:
        self._device_name, self._has_failed = device_name, True
        handles = self._host.together(self._allocate, DriverError, "cannot set up its buffer for all_reduce")
        self._host.together(
            lambda: self._open(handles),
            DriverError,
            "cannot reach another rank's GPU (all_reduce needs peer access between all of them, and one process each)",
        )
        self._has_failed = False
        _free_retired()
        threading.Thread(target=self._watch, name="restride-watcher", daemon=True).start()

    def _allocate(self) -> bytes:
        bindings = driver.bindings()
        address = int(call("cuMemHostAlloc", REPORTS.stop, bindings.CU_MEMHOSTALLOC_DEVICEMAP))
        self._words = np.ctypeslib.as_array((ctypes.c_int64 * len(self._words)).from_address(address))
        self._words[:] = 0
        self._words[TIMEOUT // WORD] = int(min(self._host.timeout * 1e9, _FOREVER_NANOSECONDS))
        self._words_on_device = int(call("cuMemHostGetDevicePointer", address, 0))
        self._last_launch = driver.new_event()
        own = self._buffers[self._host.rank] = int(call("cuMemAlloc", self._tables.inboxes.stop))
        call("cuMemsetD8", own, 0, self._tables.inboxes.start)
        # The memset is asynchronous, and must be over before another rank's first flag arrives.
        call("cuCtxSynchronize")
        handle = call("cuIpcGetMemHandle", own)
        return ctypes.string_at(handle.getPtr(), bindings.CU_IPC_HANDLE_SIZE)

    def _open(self, handles: list[bytes]) -> bytes:
        bindings = driver.bindings()
        for rank, content in enumerate(handles):
            if rank != self._host.rank:
                handle = bindings.CUipcMemHandle()
                ctypes.memmove(handle.getPtr(), content, bindings.CU_IPC_HANDLE_SIZE)
                flags = int(bindings.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
                self._buffers[rank] = int(call("cuIpcOpenMemHandle", handle, flags))
        return b""

    def _bind_all_reduce(self, refusals: int, dtype: np.dtype, op: str, algorithm: str, count: int) -> Launch:
        world_size, nbytes = self._host.world_size, count * dtype.itemsize
        kernel = AllReduce(dtype, op, world_size, self._is_two_shot(algorithm, nbytes))
        shares = world_size if kernel.two_shot else 1
        share = min(max(1, ceil_div(nbytes, BLOCKS * shares * SWEEP_BYTES)) * SWEEP_BYTES, INBOX_BYTES)
        made = CallSignature.of("all_reduce", dtype, op)._replace(count=count, refusals=refusals)
        return self._bind(kernel, made, ceil_div(nbytes, shares * share), nbytes=nbytes, share=share)

    def _bind_norm(
        self,
        refusals: int,
        dtype: np.dtype,
        options: NormOptions,
        global_scale: Any,
        algorithm: str,
        count: int,
        hidden: int,
        addresses: tuple[tuple[str, int], ...],
    ) -> list[Launch]:
        world_size, nbytes, rows = self._host.world_size, count * dtype.itemsize, count // max(hidden, 1)
        format = FORMATS[options.format].for_dtype(dtype) if options.format else None
        two_shot = self._is_two_shot(algorithm, nbytes)
        kernel = AllReduceRmsNorm(dtype, "sum", world_size, two_shot, options.has_bias, format, global_scale)
        shares = world_size if kernel.two_shot else 1
        pitch = min(max(ceil_div(hidden * dtype.itemsize, VECTOR), 1) * VECTOR, INBOX_BYTES)
        share = min(max(1, ceil_div(rows, BLOCKS * shares)), INBOX_BYTES // pitch)
        made = CallSignature.of("all_reduce_rms_norm", dtype, norm=options)._replace(
            count=count, detail=hidden, refusals=refusals
        )
        words = dict(addresses, nbytes=nbytes, share=share, rows=rows, pitch=pitch)
        first = self._bind(kernel, made, ceil_div(rows, shares * share), **words)
        if global_scale != "unknown":
            return [first]
        second, words = replace(kernel, global_scale="measured"), first.words | {"amax_count": first.blocks}
        return [first, Launch(second, min(max(rows, 1), tuning.MAX_BLOCKS), words, 0, 0)]

    def _is_two_shot(self, algorithm: str, nbytes: int) -> bool:
        automatic = _TWO_SHOT_BYTES[max(least for least in _TWO_SHOT_BYTES if least <= self._host.world_size)]
        return algorithm == "two_shot" or (algorithm == "auto" and nbytes >= automatic)

    def _bind(self, kernel: AllReduce, made: CallSignature, useful_blocks: int, **words: int) -> Launch:
        words |= made._replace(call=made.call | TWO_SHOT_BIT * kernel.two_shot)._asdict()
        words |= {"rank": self._host.rank, "own": self._buffers[self._host.rank]}
        words |= {f"buffer{rank}": address for rank, address in self._buffers.items()}
        return Launch(kernel, min(max(1, useful_blocks), BLOCKS), words, 0, 0)

    def _report(self) -> str | None:
        reports = self._words[REPORTS.start // WORD :]
        if not reports.any():
            return None
        reports = reports.reshape(MAX_RANKS, -1)
        for rank in np.flatnonzero(reports[:, THEIRS]).tolist():
            words = reports[rank].tolist()
            return mismatch({rank: CallSignature(*words[THEIRS:OURS]), self._host.rank: CallSignature(*words[OURS:])})
        if not (late := np.flatnonzero(reports[:, LATE]).tolist()):
            return None
        with suppress(CollectiveError):  # the group is closing
            self._losses = self._losses or self._host.losses()
        waited = min(self._host.timeout, _CLOSING_SECONDS) if self._closed.is_set() else self._host.timeout
        return self._losses or lateness(late, waited)

    def _watch(self) -> None:
        with suppress(CollectiveError):  # the group is closing
            while not self._closed.wait(_WATCH_SECONDS):
                if losses := self._host.losses():
                    self._losses = losses
                    self._limit_waits(0)
                    return

    def _limit_waits(self, seconds: float) -> None:
        with self._words_lock:
            self._words[TIMEOUT // WORD] = min(self._words[TIMEOUT // WORD], int(seconds * 1e9))

    def _release(self, device: driver.CudaDevice) -> None:
        own = self._buffers.pop(self._host.rank, None)
        for address in self._buffers.values():
            call("cuMemsetD8", address + self._tables.released.offset(sender=self._host.rank), 1, WORD)
        call("cuCtxSynchronize")
        while self._buffers:
            call("cuIpcCloseMemHandle", self._buffers.popitem()[1])
        if self._last_launch is not None:
            call("cuEventDestroy", self._last_launch)
        if self._words_on_device:
            with self._words_lock:
                address, self._words = self._words.ctypes.data, self._words.copy()
            call("cuMemFreeHost", address)
        if own is not None:
            _retired.append((device, own, self._host.world_size))


def _is_dense(operand: Operand) -> bool:
    shape, _, dtype, _ = operand.description
    return 0 in shape or (operand.description.is_compact and operand.address % dtype.itemsize == 0)


def _densified(operand: Operand) -> Operand:
    return operand if _is_dense(operand) else snapshot(operand)


def _free_retired() -> None:
    for device, address, world_size in list(_retired):
        table = DeviceTables.of(world_size).released
        flags = np.empty((world_size, table.stop // world_size), np.uint8)
        with device:
            call("cuMemcpyDtoH", flags, address + table.start, flags.nbytes)
            if np.count_nonzero(flags[:, 0]) == world_size - 1:
                _retired.remove((device, address, world_size))
                call("cuMemFree", address)
