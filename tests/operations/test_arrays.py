"""Every kind of array that goes in, and those that must not."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from numpy.lib.stride_tricks import as_strided

import restride

from support.configure import configured
from support.guarded import Placement, assert_same_bits, bits
from support.strategies import generators, random_placement, random_shape

DTYPES = [
    *("bool", "int8", "uint16", ">i4", "float16", ">f8", "longdouble", "complex64", "clongdouble", "M8[ns]", "m8[D]"),
    *("S7", "U3", "V0", "V100", "u1,<f4,>i2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_fixed_size_dtype(dtype):
    size = np.dtype(dtype).itemsize
    array, _ = Placement((19, 3, 23), (69 * size, 23 * size, size), slack=1).build(dtype)
    result = restride.permute_copy(array, (2, 0, 1))
    assert type(result) is np.ndarray and result.flags.c_contiguous and result.flags.owndata
    assert_same_bits(result, array.transpose(2, 0, 1))


def test_rank_0_and_rank_64():
    assert_same_bits(restride.permute_copy(np.array(2.5), ()), np.array(2.5))
    assert_same_bits(restride.contiguous(np.int16(7)), np.array(7, np.int16))
    array = np.arange(1 << 12).reshape((2, 1, 1, 1, 1) * 12 + (1,) * 4)
    assert_same_bits(restride.permute_copy(array, range(63, -1, -1)), array.T)
    with pytest.raises(ValueError, match="at most 64"):
        restride.unfold_copy(array, 0, 1, 1)


def test_a_read_only_memory_map(tmp_path):
    array = np.arange(6000, dtype=">i4").reshape(60, 100)
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    assert_same_bits(restride.select_copy(np.load(tmp_path / "a.npy", mmap_mode="r"), -1, -3), array[:, -3])


def test_a_field_of_a_structured_array():
    records = np.zeros((40, 50), "u1,<f4,<i2")
    values = np.arange(2000, dtype="<f4").reshape(50, 40)
    restride.permute_copy(values, (1, 0), out=records["f1"])
    assert_same_bits(restride.contiguous(records["f1"].T), values)
    assert not records["f0"].any() and not records["f2"].any()


def test_a_view_of_some_fields_keeps_the_others():
    source, destination = np.ones((9, 7), "i4,i4,i4"), np.zeros((7, 9), "i4,i4,i4")
    restride.permute_copy(source[["f0", "f2"]], (1, 0), out=destination[["f0", "f2"]])
    assert set(destination.ravel().tolist()) == {(1, 0, 1)}


def test_copyto_broadcasts():
    destination = np.zeros((4, 50, 3), np.int32)
    for source in (np.arange(3), np.arange(50)[:, None], np.ones((1, 1, 4, 1, 1), int), np.int64(5)):
        assert restride.copyto(destination, source) is None
        assert (destination == source).all()


@given(generators)
def test_overlap_is_as_if_the_input_were_copied_first(random):
    shape, memory = random_shape(random, 2000), np.frombuffer(bytearray(random.randbytes(1 << 20)), np.uint8)
    source, destination = (random_placement(random, shape, 2, writable) for writable in (False, True))
    starts = [1 << 19, (1 << 19) + random.choice([0, 1, 2, 64, -300])]
    if (
        max(sum(abs(step) * size for step, size in zip(side.strides, shape)) for side in (source, destination))
        < 1 << 18
    ):
        model = memory.copy()
        read, written = (
            np.ndarray(shape, "u2", model, at, side.strides) for at, side in zip(starts, (source, destination))
        )
        written[...] = read.copy()
        read, written = (
            np.ndarray(shape, "u2", memory, at, side.strides) for at, side in zip(starts, (source, destination))
        )
        with configured(tuned="streamed", thread_count=2):
            restride.contiguous(read, out=written)
        assert np.array_equal(memory, model)


@given(generators)
def test_out_is_refused_exactly_when_its_elements_collide(random):
    shape = tuple(random.randint(1, 4) for _ in range(random.randint(1, 4)))
    placement = Placement(shape, tuple(random.randint(-24, 24) for _ in shape))
    out, _ = placement.build("u2")
    addresses = np.sort(np.tensordot(placement.strides, np.indices(shape), 1), axis=None)
    source = np.arange(out.size, dtype="u2").reshape(shape)
    if (np.diff(addresses) < 2).any():
        with pytest.raises(ValueError, match="share memory"):
            restride.contiguous(source, out=out)
    else:
        assert_same_bits(restride.contiguous(source, out=out), source)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, out: restride.permute_copy(x, (0, 0), out=out),
            ValueError,
            r"dims=\(0, 0\) repeats.*\(2,3\):\(3,1\)",
        ),
        (lambda x, out: restride.permute_copy(x, (0,), out=out), ValueError, "expected 2"),
        (lambda x, out: restride.permute_copy(x, (0, 2), out=out), IndexError, r"dims\[1\]=2.*-2 to 1"),
        (lambda x, out: restride.permute_copy(x, (1.0, 0.0), out=out), TypeError, "sequence of integers"),
        (lambda x, out: restride.select_copy(x, 1, 3), IndexError, "index=3.*-3 to 2"),
        (lambda x, out: restride.select_copy(x, 1, 1.0), TypeError, "index=1.0"),
        (lambda x, out: restride.contiguous(x, out=out), ValueError, r"shape \(3, 2\).*\(2, 3\)"),
        (lambda x, out: restride.contiguous(x.T, out=out.view("i8")), TypeError, "dtype int64"),
        (lambda x, out: restride.contiguous(x.T, out=read_only(out.view())), ValueError, "read-only"),
        (lambda x, out: restride.contiguous(x.T, out=as_strided(out, strides=(0, 8))), ValueError, "share memory"),
        (lambda x, out: restride.contiguous(x.T, out=np.ma.array(out)), TypeError, "masked"),
        (lambda x, out: restride.copyto(out, x), ValueError, "does not broadcast"),
        (lambda x, out: restride.copyto(out, x.T.astype(complex)), TypeError, "cannot cast"),
        (lambda x, out: restride.contiguous(x.astype(object)), TypeError, "references"),
        (lambda x, out: restride.contiguous(np.zeros(2, "i4,O")), TypeError, "references"),
        (lambda x, out: restride.contiguous(np.array(["a"], "T")), TypeError, "references"),
        (lambda x, out: restride.contiguous(x.tolist()), TypeError, "is a list"),
        (lambda x, out: restride.contiguous(x, dtype="flaot32"), TypeError, "not a dtype"),
        (lambda x, out: restride.expand_copy(x, (1 << 40, 1 << 40, 2, 3)), ValueError, "too large"),
        (lambda x, out: restride.explain(x, target="tpu"), ValueError, "'tpu' is unknown"),
    ],
)
def test_refusals_write_nothing(call, error, message):
    array, out = np.ones((2, 3)), np.zeros((3, 2))
    restride.permute_copy(array, (1, 0), out=out.copy())  # a cached plan must not let anything through
    restride.select_copy(array, 1, 1)
    with pytest.raises(error, match=message):
        call(array, out)
    assert not out.any()


def test_huge_steps_and_offsets_that_address_nothing():
    array = np.arange(12).reshape(3, 4)
    assert restride.slice_copy(array, 1, 1, 10**30, 10**30).tolist() == [[1], [5], [9]]
    assert restride.diagonal_copy(array, 10**30).shape == (0,)


@pytest.mark.parametrize(
    "name", ["bool", "bfloat16", "float8_e5m2", "uint16", "complex128", "float4_e2m1fn_x2", "bits16"]
)
def test_torch_dtypes(name):
    dtype = getattr(torch, name)
    raw = torch.randint(0, 256, (33, 47, dtype.itemsize), dtype=torch.uint8)
    result = restride.permute_copy(raw.view(dtype)[1:, :, 0], (1, 0))
    assert result.dtype == dtype and result.is_contiguous()
    assert torch.equal(result.view(torch.uint8).reshape(47, 32, -1), raw[1:].transpose(0, 1))


def test_libraries_mix_and_a_written_tensor_has_a_new_version():
    out = torch.zeros(3, 2, dtype=torch.float64)
    weight = torch.ones(3, 2, dtype=torch.float64, requires_grad=True)
    loss = (weight * out).sum()
    assert restride.permute_copy(np.arange(6.0).reshape(2, 3), (1, 0), out=out) is out
    assert out.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lazy_conj_and_neg_bits():
    values = torch.randn(20, 30, dtype=torch.complex64)
    for lazy in (values.conj(), values.conj().imag, torch._neg_view(values).conj()):
        assert torch.equal(restride.permute_copy(lazy, (1, 0)), lazy.T)
        fresh = torch.randn(20, 30, dtype=lazy.dtype)
        restride.copyto(lazy, fresh)
        assert torch.equal(lazy, fresh)


def test_a_tensor_that_requires_grad_is_never_silently_detached():
    weight = torch.nn.Parameter(torch.randn(4, 5))
    with pytest.raises(ValueError, match="requires grad"):
        restride.copyto(torch.empty(4, 5), weight)
    with pytest.raises(ValueError, match="requires grad"):
        restride.copyto(weight, torch.empty(4, 5))
    with torch.no_grad():
        assert torch.equal(restride.permute_copy(weight, (1, 0)), weight.T)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


def freed():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(8)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        lambda: torch.empty(3, device="meta"),
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3, 3)),
        lambda: torch._efficientzerotensor(3),
        freed,
    ],
)
def test_tensors_without_plain_storage_are_refused(make):
    tensor = make()
    with pytest.raises(TypeError, match="expected a"):
        restride.contiguous(tensor)


class Foreign:
    """An array of some other library, known only through DLPack."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class ForeignWithNamespace(Foreign):
    def __array_namespace__(self):
        return torch


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


@pytest.mark.parametrize("name", ["int16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_dlpack(name):
    tensor = torch.arange(1, 601).reshape(20, 30).to(getattr(torch, name))
    expected = tensor.view(torch.uint8).numpy().view(name).T
    for wrap in (Foreign, Legacy):
        assert_same_bits(restride.permute_copy(wrap(tensor), (1, 0)), expected)
    own, out = restride.contiguous(ForeignWithNamespace(tensor.T)), Foreign(torch.empty(30, 20, dtype=tensor.dtype))
    assert restride.permute_copy(tensor, (1, 0), out=out) is out
    for result in (own, out.inner):
        assert result.dtype == tensor.dtype
        assert result.view(torch.uint8).numpy().tobytes() == bits(expected).tobytes()


def test_a_read_only_dlpack_array_is_not_written():
    with pytest.raises(ValueError, match="read-only"):
        restride.copyto(Foreign(read_only(np.zeros(3))), np.ones(3))


def test_a_view_of_more_elements_than_64_bits_count_cannot_be_written():
    with pytest.raises(ValueError, match="too large"):
        restride.copyto(restride.view(np.zeros(4), restride.Layout(10**30, 0)), 1)
