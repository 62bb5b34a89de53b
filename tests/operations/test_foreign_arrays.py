"""Arrays of other libraries must get the whole result, or the call must raise."""

import ctypes
import importlib.util
import os
from types import SimpleNamespace

import numpy as np
import pytest

import restride
from restride.arrays.abi import capsule_name, capsule_pointer

from support.processes import run_python

NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


class Foreign:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


def of_a_library(array, convert):
    """`array`, in a library whose `from_dlpack` applies `convert` to what it is given."""

    class Array(Foreign):
        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=lambda given: convert(np.from_dlpack(given)))

    return Array(array)


def narrow(array):
    return array.astype(NARROWED.get(array.dtype.name, array.dtype))


@pytest.fixture
def group():
    with restride.Group(f"foreign arrays {os.getpid()}", rank=0, world_size=1) as alone:
        yield alone


@pytest.mark.parametrize("dtype", NARROWED)
@pytest.mark.parametrize("convert", [narrow, lambda array: Foreign(narrow(array))], ids=["NumPy's dtypes", "its own"])
def test_a_library_that_narrows_the_result_is_refused(dtype, convert, group):
    wide = of_a_library(np.full(2, 2**40 + 1, dtype), convert)
    for call in [
        restride.contiguous,
        restride.compile(restride.flip, wide, (0,)),
        lambda x: restride.contiguous(restride.from_dlpack(x)),
        lambda x: restride.cat([x, x]),
        lambda x: restride.stack([x, x]),
        group.all_gather,
        *([group.reduce_scatter] if dtype in ("int64", "float64") else []),
    ]:
        with pytest.raises(TypeError, match=f"cannot hold the result, {dtype} .* make it {NARROWED[dtype]}"):
            call(wide)
    assert np.array_equal(restride.contiguous(wide, out=np.zeros(2, dtype)), wide.inner)
    assert restride.flip(wide, (0,), out=wide) is wide


def test_a_cast_or_a_promotion_is_held_to_the_same_rule():
    array = of_a_library(np.full(2, 2.0**40, "f4"), lambda array: Foreign(narrow(array)))
    assert restride.contiguous(array).inner.tolist() == [2**40] * 2
    with pytest.raises(TypeError, match="cannot hold the result, int64"):
        restride.contiguous(array, dtype="int64")
    with pytest.raises(TypeError, match="cannot hold the result, float64"):
        restride.cat([array, np.ones(2)])


@pytest.mark.parametrize(
    ("convert", "dtype", "message"),
    [
        (np.ravel, "f4", r"make it float32 \(1,\)"),
        (lambda array: array.view("u1"), "bool", "make it uint8"),
        (np.float32, "bfloat16", "cannot hold the result, bfloat16"),
        (np.asarray, ">f4", "cannot hold the result, >f4"),
    ],
)
def test_other_results_that_a_library_cannot_hold(convert, dtype, message):
    with pytest.raises(TypeError, match=message):
        restride.contiguous(of_a_library(np.ones((), "f4"), convert), dtype=dtype)


class CopiesUnlessForbidden(Foreign):
    def __dlpack__(self, *, copy=None, **options):
        return self.inner.__dlpack__(copy=copy is not False, **options)


class MustCopy(Foreign):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("only a copy can be exported")
        return self.inner.__dlpack__(copy=True, **options)


class FlagsItsCopy(Foreign):
    """It keeps one copy, so only the flag gives it away."""

    def __init__(self, inner):
        self.inner, self._copy = inner, inner.copy()

    def __dlpack__(self, **options):
        capsule = self._copy.__dlpack__(**options)
        ctypes.c_uint64.from_address(capsule_pointer(capsule, capsule_name(capsule)) + 24).value |= 2
        return capsule


class HidesItsCopy(Foreign):
    def __dlpack__(self, **options):
        return self.inner.copy().__dlpack__(**options)


class PredatesTheArguments(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.copy().__dlpack__()


class Immutable(Foreign):
    """As JAX does, it takes the arguments and still exports the struct that has no flags."""

    def __dlpack__(self, **options):
        return self.inner.__dlpack__()


WRITES = {
    "copyto": lambda out, group: restride.copyto(out, np.ones((1, 3))),
    "out=": lambda out, group: restride.flip(np.ones((1, 3)), (1,), out=out),
    "stack": lambda out, group: restride.stack([np.ones(3)], out=out),
    "wrapped": lambda out, group: restride.copyto(restride.from_dlpack(out), np.ones((1, 3))),
    "all_gather": lambda out, group: group.all_gather(np.ones(3), out=out),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_producer_that_can_share_its_memory_is_asked_to(write, group):
    out = CopiesUnlessForbidden(np.zeros((1, 3)))
    WRITES[write](out, group)
    assert out.inner.all()


@pytest.mark.parametrize(
    ("producer", "error", "message"),
    [
        (MustCopy, TypeError, "cannot be written through DLPack: only a copy"),
        (FlagsItsCopy, ValueError, "exports a copy"),
        (HidesItsCopy, ValueError, "exports a copy"),
        (PredatesTheArguments, ValueError, "before 1.0"),
        (Immutable, ValueError, "before 1.0"),
    ],
)
def test_a_producer_that_would_lose_a_write_can_only_be_read(producer, error, message, group):
    array = producer(np.full((1, 3), 5.0))
    for write in [*WRITES.values(), lambda out, group: group.all_reduce(out)]:
        with pytest.raises(error, match=message):
            write(array, group)
    assert restride.contiguous(array).tolist() == array.inner.tolist() == [[5, 5, 5]]


@pytest.mark.parametrize("producer", [FlagsItsCopy, HidesItsCopy])
def test_a_copy_on_a_gpu_is_not_written_either(producer):
    class OnAGpu(producer):
        def __dlpack__(self, *, stream, **options):
            return super().__dlpack__(**options)

        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(ValueError, match="exports a copy"):
        restride.copyto(OnAGpu(np.zeros(3)), OnAGpu(np.ones(3)))


def test_jax():
    """In a process of its own, because JAX starts threads, and later tests fork."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    source = """
        import jax, jax.numpy as jnp, numpy as np, pytest, restride
        x = jnp.full(1, 2.0**40)
        for dtype in ("int64", "uint64", "float64"):
            with pytest.raises(TypeError, match=f"cannot hold the result, {dtype}"):
                restride.contiguous(x, dtype=dtype)
        with pytest.raises(ValueError, match="read-only"):
            restride.copyto(x, np.ones(1, "f4"))
        jax.config.update("jax_enable_x64", True)
        for dtype in ("int64", "bfloat16"):
            result = restride.contiguous(x, dtype=dtype)
            assert isinstance(result, jax.Array) and result.dtype == dtype and result.tolist() == [2**40]
    """
    run_python(source, JAX_PLATFORMS="cpu", JAX_ENABLE_X64=0)
