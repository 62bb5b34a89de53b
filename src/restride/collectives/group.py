"""The public `Group`. A call on dense arrays goes straight to a builtin once one like it has been checked here."""

import functools
import importlib
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar, cast

import numpy as np

from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK
from restride.collectives import arguments
from restride.collectives.arguments import (
    NormArguments,
    is_on_gpu,
    native_dtype,
    norm_format,
    operand,
    publish,
    rank_in,
    result_for,
    scale_array,
    shares,
)
from restride.collectives.errors import CollectiveError, disagreement
from restride.collectives.host import staging
from restride.collectives.host.channel import Channel
from restride.collectives.host.kernels import call_spec
from restride.collectives.host.mailbox import Mailbox, transfer_view
from restride.collectives.host.send_recv import RECEIVES, SENDS
from restride.collectives.host.structs import MAX_RANKS
from restride.collectives.reduction import OPS, require_reducible
from restride.collectives.signature import ALGORITHMS, choice
from restride.formats import PAIRS
from restride.ops.arguments import integer, integers
from restride.ops.quantization import listed_outputs
from restride.runtime.dispatch import ArrayT

Method = TypeVar("Method", bound=Callable[..., Any])


def _collective(method: Method) -> Method:
    """Hold the group's lock, and tell the channel of a failure. The fastest calls inline this, to save a call."""

    @functools.wraps(method)
    def call(self: "Group", *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            try:
                self._channel.require_ready()
                return method(self, *arguments, **keywords)
            except BaseException as error:
                self._channel.after_failed_call(error)
                raise

    return cast(Method, call)


class Group:
    """The `world_size` processes of this machine and user that give the same `name`. Waits until all have.

    Every rank makes the same calls in the same order. A rank that dies, leaves, disagrees or keeps the others waiting
    for `timeout` seconds makes them raise `CollectiveError`, which closes the group. So does a rank that alone has
    a call refused for a bad argument.

    >>> with restride.Group("alone", rank=0, world_size=1) as group:
    ...     group.all_gather(np.arange(3)).tolist()
    [[0, 1, 2]]
    """

    def __init__(self, name: str, rank: int, world_size: int, timeout: float = 300.0) -> None:
        if not isinstance(name, str) or not name:
            error = ValueError if isinstance(name, str) else TypeError
            raise error(f"name={name!r} cannot name a group: expected a string that is not empty")
        world_size = integer(world_size, "world_size")
        if not 1 <= world_size <= MAX_RANKS:
            raise ValueError(f"world_size={world_size} is out of range: expected 1 to {MAX_RANKS}")
        rank = rank_in(rank, "rank", world_size)
        if not arguments.number(timeout, "timeout", "seconds") > 0:
            raise ValueError(f"timeout={timeout!r} is not positive: expected seconds, or math.inf")
        self._name = name
        self._channel = channel = Channel(name, rank, range(world_size), float(timeout))
        channel.state.counts_versions = True
        self._lock, self._attempt, self._mailbox = channel.lock, channel.attempt, Mailbox(channel)
        self._device_reducer: Any = None
        weakref.finalize(self, channel.close)

    @property
    def rank(self) -> int:
        return self._channel.rank

    @property
    def world_size(self) -> int:
        return self._channel.world_size

    @_collective
    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """A new array in shared memory, which collectives read where it lies. Every rank calls this, and gets its own.

        A torch dtype gives a tensor, and a NumPy dtype or a name a NumPy array. It stays valid after `close()`.
        """
        return _shared_array(self._channel, shape, dtype)

    def all_reduce(self, x: Any, op: str = "sum", algorithm: str = "auto") -> None:
        """Replace `x` on every rank by the element-wise sum, avg, min, max or product over the ranks.

        `algorithm` is "one_shot", "two_shot" or "auto", which chooses by size. All give the same bits.
        """
        with self._lock:
            try:
                if self._attempt((op, algorithm), False, x, x) is None:
                    self._all_reduce(x, op, algorithm)
            except BaseException as error:
                self._channel.after_failed_call(error)
                raise

    def all_reduce_rms_norm(
        self,
        x: Any,
        residual: Any,
        weight: Any,
        eps: float = 1e-6,
        out: Any = None,
        *,
        bias: Any = None,
        quantize: str | None = None,
        global_scale: Any = None,
        algorithm: str = "auto",
    ) -> Any:
        """Add the sum of `x` over the ranks, and `bias`, to `residual` in place. Return it RMS-normalised and weighted.

        The mean is over the last dim, and in float32. `x` is left as it was. With `quantize`, "float8_e4m3fn" with a
        scale for each row or "nvfp4", the result, `out` and `global_scale` are those of `restride.quantize`.
        """
        with self._lock:
            try:
                quantize = None if quantize is None else norm_format(str(quantize))
                key = ("norm", eps, algorithm, bias is None, quantize, global_scale is None)
                if quantize is None:
                    result = self._attempt(key, False, x, out, residual, weight, bias)
                else:
                    result = self._attempt_quantized(key, x, out, residual, weight, bias, quantize, global_scale)
                if result is not None:
                    return result
                self._channel.require_ready()
                norm = NormArguments.check(x, residual, weight, eps, out, bias, quantize, global_scale)
                return self._normalise(norm, residual, out, choice(algorithm, "algorithm", ALGORITHMS))
            except BaseException as error:
                self._channel.after_failed_call(error)
                raise

    @_collective
    def all_gather(self, x: ArrayT, out: ArrayT | None = None) -> ArrayT:
        """Stack every rank's `x` in rank order, as an array of shape `(world_size, *x.shape)`."""
        source = operand(x, "x")
        shape, _, dtype, _ = source.description
        result, spec = (
            result_for(source, (self.world_size, *shape), out),
            call_spec("all_gather", self.world_size, dtype),
        )
        staging.run_between(self._channel, spec, dtype, source.to_numpy(), result.to_numpy(write=True))
        return publish(result, source, out)

    @_collective
    def reduce_scatter(self, x: ArrayT, op: str = "sum", out: ArrayT | None = None) -> ArrayT:
        """Reduce `x` over the ranks as `all_reduce` does, and return this rank's equal share of dim 0."""
        source = operand(x, "x")
        shape, dtype = source.description.shape, native_dtype(source)
        share = shares(shape, "x", None, "", self.world_size)[0]
        spec = call_spec("reduce_scatter", self.world_size, dtype, choice(op, "op", OPS))
        result = result_for(source, (share, *shape[1:]), out)
        staging.run_between(self._channel, spec, dtype, source.to_numpy(), result.to_numpy(write=True))
        return publish(result, source, out)

    @_collective
    def broadcast(self, x: Any, root: int = 0) -> None:
        """Replace `x` on every rank by the `x` of rank `root`."""
        root = rank_in(root, "root", self.world_size)
        array = operand(x, "x", write=self.rank != root)
        view, dtype = array.to_numpy(write=self.rank != root), array.description.dtype
        spec = call_spec("broadcast", self.world_size, dtype, root=root)
        staging.run_in_place(self._channel, spec, dtype, view, None if self.rank == root else view)
        if self.rank != root:
            array.adapter.written(array)

    def all_to_all(
        self,
        x: ArrayT,
        out: ArrayT | None = None,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
    ) -> ArrayT:
        """Send part r of dim 0 of `x` to rank r, and return the parts that arrive, joined in rank order.

        The parts are equal, unless the split sizes give their lengths: those received, and those sent.
        """
        with self._lock:
            try:
                is_equal = output_split_sizes is None and input_split_sizes is None
                result: ArrayT | None = self._attempt("all_to_all", False, x, out) if is_equal else None
                return self._all_to_all(x, out, output_split_sizes, input_split_sizes) if result is None else result
            except BaseException as error:
                self._channel.after_failed_call(error)
                raise

    def send(self, x: Any, dst: int) -> None:
        """Copy `x` to the array that rank `dst` gives to `recv`. Waits until it has arrived."""
        try:
            if not self._mailbox.transfer(SENDS, x, dst):
                self._transfer(SENDS, x, dst, "dst")
        except BaseException:
            self._mailbox.count_refusal(dst)
            raise

    def recv(self, x: Any, src: int) -> None:
        """Replace `x` by the next array that rank `src` sends to this one."""
        try:
            if not self._mailbox.transfer(RECEIVES, x, src):
                self._transfer(RECEIVES, x, src, "src")
        except BaseException:
            self._mailbox.count_refusal(src)
            raise

    @_collective
    def barrier(self) -> None:
        """Wait until every rank has called this."""
        if self._device_reducer is not None:
            self._device_reducer.check()
        self._channel.barrier()

    def close(self) -> None:
        """Leave the group, without waiting for the others. Closing again does nothing.

        Raises `CollectiveError` if a queued CUDA all-reduce has failed and no call has said so yet.
        """
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.close()
        except CollectiveError:
            if not any(exception):  # do not replace the exception that ended the block
                raise

    def __repr__(self) -> str:
        return f"Group({self._name!r}, rank={self.rank}, world_size={self.world_size})"

    def _all_reduce(self, x: Any, op: str, algorithm: str) -> None:
        channel = self._channel
        channel.require_ready()
        op, algorithm = choice(op, "op", OPS), choice(algorithm, "algorithm", ALGORITHMS)
        array = operand(x, "x", write=True, allows_cuda=True)
        dtype = native_dtype(array)
        require_reducible(dtype, op)
        if is_on_gpu(array):
            self._reducer_for_devices().all_reduce(array, op, algorithm)
        else:
            spec = channel.remember(
                (op, algorithm), dtype, call_spec("all_reduce", self.world_size, dtype, op, algorithm)
            )
            # Described again, because under a lazy negative bit the values to read are not those in memory.
            staging.run_in_place(channel, spec, dtype, operand(x, "x").to_numpy(), array.to_numpy(write=True))
        array.adapter.written(array)

    def _attempt_quantized(
        self, key: Any, x: Any, out: Any, residual: Any, weight: Any, bias: Any, format: str, scale: Any
    ) -> Any:
        """Gives None if Python has to check the call."""
        data, *planes = [None] * 3 if out is None else [*listed_outputs(out, format), None][:3]
        if out is not None and any(each is None for each in [data, *planes][: 2 + (format in PAIRS)]):
            return None
        given = scale_array(float(scale), format) if isinstance(scale, float | int | np.floating) else scale
        results: list[Any] = []
        self._attempt(key, False, x, data, residual, weight, bias, given, *planes, results)
        return _as_quantized(results) if results else None

    def _normalise(self, norm: NormArguments, residual: Any, out: Any, algorithm: str) -> Any:
        eps, has_bias, format, has_given_scale = norm.options
        if is_on_gpu(norm.x):
            self._reducer_for_devices().all_reduce_rms_norm(norm, algorithm)
        else:
            dtype = native_dtype(norm.x)
            spec = call_spec("all_reduce_rms_norm", self.world_size, dtype, algorithm=algorithm, norm=norm.options)
            self._channel.remember(("norm", eps, algorithm, not has_bias, format, not has_given_scale), dtype, spec)
            staging.run_norm(self._channel, spec, norm, operand(residual, "residual").to_numpy(write=True))
        norm.residual.adapter.written(norm.residual)
        if format is None:
            return publish(norm.outs[0], norm.x, out)
        given = [None] * len(norm.outs) if out is None else listed_outputs(out, format)
        return _as_quantized([publish(result, norm.x, array) for result, array in zip(norm.outs, given)])

    def _all_to_all(self, x: ArrayT, out: ArrayT | None, received: Any, sent: Any) -> ArrayT:
        self._channel.require_ready()
        source = operand(x, "x")
        shape, _, dtype, _ = source.description
        sent = shares(shape, "x", sent, "input_split_sizes", self.world_size)
        if received is not None:
            received = integers(received, "output_split_sizes")
            shape = (max(sum(received), 0), *shape[1:])
        elif out is not None and sent != sent[:1] * len(sent):
            shape = (*operand(out, "out", write=True).description.shape[:1], *shape[1:])
        received = shares(shape, "the result", received, "output_split_sizes", self.world_size)
        result, spec = result_for(source, shape, out), call_spec("all_to_all", self.world_size, dtype)
        self._channel.remember("all_to_all", dtype, spec)
        pieces = arguments.split(source.to_numpy(), sent), arguments.split(result.to_numpy(write=True), received)
        staging.prepare_all_to_all(self._channel, spec, *pieces)(False)
        return publish(result, source, out)

    def _transfer(self, direction: int, x: Any, peer: int, name: str) -> None:
        self._channel.require_open()
        peer, is_written = rank_in(peer, name, self.world_size), direction == RECEIVES
        if peer == self.rank:
            raise ValueError(f"{name}={peer} is this rank, which would wait for itself: expected another")
        array = operand(x, "x", write=is_written)
        transfer_view(self._mailbox, direction, array.to_numpy(write=is_written), peer)
        if is_written:
            array.adapter.written(array)

    def _reducer_for_devices(self) -> Any:
        if self._device_reducer is None:
            module = importlib.import_module("restride.collectives.cuda.reducer")
            self._device_reducer = module.DeviceReducer(self._channel)
            self._channel.on_close.append(self._device_reducer.close)
        return self._device_reducer


def _as_quantized(arrays: list[Any]) -> tuple[Any, Any]:
    """The data and each plane, as `restride.quantize` gives them."""
    return arrays[0], arrays[1] if len(arrays) == 2 else tuple(arrays[1:])


# Far more than any machine has, and small enough that all ranks' parts fit a 64-bit offset.
_MOST_BYTES = 1 << 50


def _shared_array(channel: Channel, shape: Any, given_dtype: Any) -> Any:
    """Needs the channel's lock."""
    shape = integers(shape, "shape") if isinstance(shape, Iterable) else (integer(shape, "shape"),)
    dtype, torch = to_dtype(given_dtype), sys.modules.get("torch")
    require_plain_bits(dtype, "the array")
    nonzero_bytes = math.prod(filter(None, shape)) * max(dtype.itemsize, 1)
    if min(shape, default=0) < 0 or len(shape) > MAX_RANK or nonzero_bytes > _MOST_BYTES:
        raise ValueError(
            f"shape={shape} is out of range: expected up to {MAX_RANK} sizes, none negative, and under 2**50 bytes"
        )
    window = _add_window(channel, f"empty({shape}, {dtype})", math.prod(shape) * dtype.itemsize)
    if torch is None or not isinstance(given_dtype, torch.dtype):
        return np.ndarray(shape, dtype, window)
    storage = torch.from_numpy(window).untyped_storage()
    return torch.empty(0, dtype=given_dtype, device="cpu").set_(storage, 0, shape)


def _add_window(channel: Channel, call: str, nbytes: int) -> np.ndarray:
    made: list[np.ndarray] = []

    def add() -> bytes:
        made.append(channel.windows.add(nbytes))
        return b""

    try:
        calls = [text.decode() for text in channel.exchange(call.encode())]
        if len(set(calls)) > 1:
            raise CollectiveError(disagreement(dict(zip(channel.labels, calls))))
        channel.together(add, OSError, f"cannot have {nbytes} bytes of shared memory in /dev/shm")
    except BaseException as error:
        made.clear()
        channel.abandon(error)
        raise
    return made[0]
