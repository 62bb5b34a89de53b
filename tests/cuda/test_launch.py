"""Devices, streams, graphs and array libraries, against a mock driver that holds each call to the API's rules."""

import ctypes
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import restride
from restride.arrays import dlpack
from restride.backends.cuda import driver
from restride.jit import recipes

from support.gpu.arrays import Foreign, admit, fake_cupy, fake_torch_cuda
from support.gpu.driver import MockDriver, Refusal, installed
from support.guarded import assert_same_bits


def matrix():
    return np.arange(48 * 64, dtype=np.float32).reshape(48, 64)


def test_a_copy_is_one_launch_on_the_current_stream_of_the_arrays_device(emulated):
    emulated.streams.update({0: 11, 3: 33})
    array = emulated.ndarray(matrix(), ordinal=3)
    restride.transpose_copy(array, 0, 1)
    emulated.driver.calls.clear()
    result = restride.transpose_copy(array, 0, 1)
    assert emulated.driver.calls == ["cuCtxGetCurrent", "cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"]
    launch = emulated.driver.launches[-1]
    assert (launch.stream, launch.function.context, result.device.id) == (33, 103, 3)
    assert_same_bits(result.get(), matrix().T)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: restride.transpose_copy(x, 0, 1),
        lambda x, index: restride.contiguous(x, dtype="float16", scale=2),
        lambda x, index: restride.cat([x, x], 1),
        lambda x, index: restride.copyto_many([x[:4]], [x[4:8]]),
        lambda x, index: restride.pad(x, (4, 4)),
        lambda x, index: restride.index_select(x, 0, index),
    ],
)
def test_a_new_size_needs_no_python_and_two_calls_to_the_driver(emulated, call):
    index = emulated.ndarray(np.arange(5))
    with driver.device_named("cuda:0"):
        call(emulated.ndarray(np.ones((160, 64), "f4")), index)
        emulated.driver.calls.clear()
        with mock.patch.object(recipes, "extend", side_effect=AssertionError):
            call(emulated.ndarray(np.ones((224, 64), "f4")), index)
        assert emulated.driver.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]


def test_a_launch_that_fails_raises_and_restores_the_context(emulated):
    refusal = Refusal(emulated.driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)
    with (
        mock.patch.object(MockDriver, "_cuLaunchKernel", side_effect=refusal),
        pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA_ERROR_ILLEGAL_ADDRESS"),
    ):
        restride.contiguous(emulated.ndarray(matrix()))
    assert emulated.driver.calls.count("cuLaunchKernel") == 1 and not emulated.driver.contexts


def test_an_empty_copy_calls_no_driver(emulated):
    assert restride.flip(emulated.ndarray(np.empty((0, 3))), [0]).shape == (0, 3)
    assert emulated.driver.calls == []


def test_a_graph_captures_even_a_first_call_with_its_scales(emulated):
    emulated.streams[0] = 7
    array, scale = emulated.ndarray(matrix()), np.arange(48, dtype=np.float32)
    with emulated.driver.capture(7) as replay:
        result = restride.permute_copy(array, (1, 0), scale=scale)
    factors, scale[:] = scale.copy(), 0
    for value in (2, 3):
        array.host[:] = value
        replay()
        assert_same_bits(result.get(), array.host.T * factors)


def test_torch_tensors(emulated):
    tensor, out = torch.from_numpy(matrix()).bfloat16(), torch.zeros(64, 48)
    with fake_torch_cuda(emulated.driver, ordinal=2, stream=22) as devices:
        result = restride.transpose_copy(tensor, 0, 1)
        assert restride.transpose_copy(tensor, 0, 1, out=out, dtype=torch.float32) is out
    assert "cuda:2" in devices
    assert {(launch.stream, launch.function.context) for launch in emulated.driver.launches} == {(22, 102)}
    assert torch.equal(result, tensor.T) and torch.equal(out, tensor.T.float())
    assert out._version == 1


def test_two_libraries_streams_wait_for_each_other(emulated):
    emulated.streams[0] = 11
    array, out = emulated.ndarray(matrix()), torch.zeros(48, 64)
    with fake_torch_cuda(emulated.driver, stream=22):
        restride.contiguous(array, out=out)
    # Each is the stream waited for, the one that waits, and the number of launches until then.
    assert emulated.driver.waits == [(22, 11, 0), (11, 22, 1)]
    assert not emulated.driver.events
    assert_same_bits(out.numpy(), matrix())


@pytest.mark.parametrize("captured", [11, 22])
def test_a_capture_of_one_librarys_stream_is_refused_before_it_is_lost(emulated, captured):
    emulated.streams[0], driver = 11, emulated.driver
    array, out = emulated.ndarray(matrix()), torch.zeros(48, 64)
    with fake_torch_cuda(driver, stream=22), driver.capture(captured) as replay:
        with pytest.raises(RuntimeError, match="only one is being captured"):
            restride.contiguous(array, out=out)
        assert not driver.waits and not driver.launches
        if captured == 22:
            emulated.streams[0] = 22
            restride.contiguous(array, out=out)
            replay()
            assert_same_bits(out.numpy(), matrix())


def test_only_a_kernels_first_use_makes_the_host_wait(emulated):
    emulated.driver.is_lazy, array = True, emulated.ndarray(matrix())
    for queued in (1, 3):
        restride.flip(array, [0])
        restride.contiguous(array, dtype="float16")
        assert len(emulated.driver.queued) == queued


@pytest.mark.parametrize(("current", "told"), [(0, 1), (44, 44)])
def test_a_dlpack_producer_is_told_the_stream(emulated, current, told):
    emulated.streams[0] = current
    host = admit(emulated.driver, matrix()[3:, ::-2])
    array, references = Foreign(host), sys.getrefcount(host)
    out = restride.contiguous(array, out=emulated.empty(host.shape, host.dtype))
    assert array.streams == [-1, told] and emulated.driver.launches[-1].stream == current
    assert sys.getrefcount(host) == references, "the capsule was not released"
    assert_same_bits(out.get(), host)


def test_a_dlpack_producer_sees_the_copy_finished(emulated):
    emulated.driver.is_lazy, emulated.streams[0] = True, 44
    out = Foreign(admit(emulated.driver, matrix() * 0))
    restride.contiguous(emulated.ndarray(matrix()), out=out)
    assert_same_bits(out.host, matrix())


def test_a_graph_captures_a_dlpack_array_without_touching_the_default_stream(emulated):
    emulated.streams[0] = 7
    array, out = Foreign(admit(emulated.driver, matrix())), emulated.ndarray(matrix() * 0)
    with emulated.driver.capture(7) as replay:
        restride.contiguous(array, out=out)
    replay()
    assert array.streams == [-1, 7]
    assert_same_bits(out.get(), matrix())


def test_a_producer_that_names_its_stream_is_ordered_by_events(emulated):
    def current_work_stream(device_type, ordinal, place):
        ctypes.c_size_t.from_address(place).value = 22
        return 0

    api = dlpack._ExchangeAPI(major=1, minor=2)
    api.current_work_stream = type(api.current_work_stream)(current_work_stream)
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(api), b"dlpack_exchange_api", None)
    out = type("Modern", (Foreign,), {"__dlpack_c_exchange_api__": capsule})(admit(emulated.driver, matrix() * 0))
    emulated.streams[0] = 11
    restride.contiguous(emulated.ndarray(matrix()), out=out)
    assert emulated.driver.waits == [(22, 11, 0), (11, 22, 1)] and "cuStreamSynchronize" not in emulated.driver.calls
    assert_same_bits(out.host, matrix())


def test_a_producer_that_needs_a_stream_gets_the_default_one(emulated):
    class Strict(Foreign):
        def __dlpack__(self, *, stream, **options):
            if stream == -1:
                raise RuntimeError("invalid resource handle")
            return super().__dlpack__(stream=stream, **options)

    out = restride.contiguous(Strict(admit(emulated.driver, matrix())), out=emulated.ndarray(matrix() * 0))
    assert_same_bits(out.get(), matrix())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_dlpack_on_both_sides(emulated, dtype):
    tensor, out = torch.from_numpy(matrix() % 7).to(dtype)[1:], torch.empty(64, 47, dtype=dtype)
    emulated.driver.regions["everything"] = (0, 1 << 63, True)
    restride.transpose_copy(Foreign(tensor), 0, 1, out=Foreign(out))
    assert torch.equal(out.view(torch.uint8), tensor.T.contiguous().view(torch.uint8))


class Unversioned(Foreign):
    def __dlpack__(self, *, stream):
        return super().__dlpack__(stream=stream)


def test_a_producer_from_before_dlpack_1_can_only_be_read(emulated):
    array, other = Unversioned(admit(emulated.driver, matrix())), emulated.ndarray(matrix() * 0)
    assert_same_bits(restride.contiguous(array, out=other).get(), matrix())
    with pytest.raises(ValueError, match="read-only"):
        restride.contiguous(other, out=array)


def test_refusals_come_before_any_launch(emulated):
    array, frozen = emulated.ndarray(matrix()), matrix()
    frozen.flags.writeable = False
    for input, options, error, complaint in [
        (Foreign(matrix()), {}, TypeError, "DLPack cannot allocate"),
        (array, {"out": Foreign(frozen)}, ValueError, "read-only"),
        (array, {"out": emulated.ndarray(matrix(), ordinal=1)}, (TypeError, ValueError), "cuda:1"),
        (array, {"scale": emulated.ndarray(matrix(), ordinal=1)}, TypeError, "scale is on cuda:1"),
        (array, {"dtype": ">f4"}, TypeError, "byte-swapped"),
        (emulated.ndarray(matrix(), ordinal=9), {}, RuntimeError, "cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"),
    ]:
        with pytest.raises(error, match=complaint):
            restride.contiguous(input, **options)
    assert emulated.driver.launches == []


@pytest.mark.parametrize(("capability", "architecture"), [((7, 5), 75), ((8, 7), 86), ((12, 0), 90)])
def test_a_gpu_gets_the_newest_ptx_that_it_can_load(capability, architecture):
    with installed(capability=capability) as mocked, fake_cupy(mocked) as cupy:
        restride.contiguous(cupy.ndarray(matrix()))
        ((image, _),) = mocked.modules.values()
        assert f".target sm_{architecture}\n".encode() in image


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(ImportError, match=r"restride\[cuda\]"):
        driver.bindings.__wrapped__()
