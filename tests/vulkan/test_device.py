"""Pipelines, queueing, limits and errors. Whatever could abort wgpu runs in a process of its own."""

import json
import os
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import restride
from restride.backends.vulkan import device as devices
from restride.vulkan import adapter_names, upload

from support.processes import run_python

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_a_new_size_builds_no_pipeline(storage, device):
    restride.permute_copy(upload(np.zeros((2, 3, 5), "u1"), storage), (2, 0, 1)).numpy()
    kernels = restride.cache_info().kernels
    assert any(key[0] == device.name for key in restride.jit.cache.loaded_kernels if isinstance(key, tuple))
    with mock.patch.object(device, "build", side_effect=AssertionError):
        for shape in [(64, 64, 64), (1, 1, 1), (33, 1, 70), (8, 8, 1), (5, 200, 3)]:
            array = np.random.default_rng(0).integers(0, 256, shape, "u1")
            tensor = upload(array, storage)
            assert np.array_equal(restride.permute_copy(tensor, (2, 0, 1)).numpy(), array.transpose(2, 0, 1))
            assert np.array_equal(restride.select_copy(tensor, 1, -1).numpy(), array[:, -1])
    assert restride.cache_info().kernels == kernels


def test_only_a_download_waits_or_leaves_the_device(device):
    array = np.arange(2 * 5 * 6 * 7, dtype="f4").reshape(2, 5, 6, 7)
    with mock.patch("wgpu.GPUPromise.sync_wait", side_effect=AssertionError):
        tensor = upload(array, "texture", -3)
        with mock.patch.object(device.wgpu.queue, "write_buffer", side_effect=AssertionError):
            result = restride.slice_copy(restride.cat([tensor, restride.flip(tensor, (1,))], 1), 1, 1, None, 3)
        with pytest.raises(AssertionError):
            upload(array).numpy()
    assert np.array_equal(result.numpy(), np.concatenate([array, array[:, ::-1]], 1)[:, 1::3])


def test_compile(device):
    images = restride.from_dlpack(upload(np.zeros((4, 6, 3), "u1"))).mark_compact_shape_dynamic(mode=0)
    to_planar = restride.compile(restride.permute_copy, images, (2, 0, 1), dtype="float32")
    array = np.random.default_rng(0).integers(0, 256, (50, 6, 3), "u1")
    texture, out = upload(array, "texture", -2), upload(np.zeros((3, 50, 6), "f4"), "texture", -3)
    last_row = restride.compile(restride.select_copy, texture, 0, -1)
    with mock.patch.object(device, "build", side_effect=AssertionError):
        results = to_planar(upload(array)), to_planar(upload(array), out=out), last_row(texture)
    for result, expected in zip(results, [array.transpose(2, 0, 1)] * 2 + [array[-1]]):
        assert np.array_equal(result.numpy(), expected)
    with pytest.raises(ValueError, match="expected exactly"):
        last_row(upload(array, "texture", -1))
    with pytest.raises(ValueError, match="expected an array on vulkan:0"):
        to_planar(array)


def test_explain_names_the_storage_that_would_be_written():
    array = np.zeros((2, 20, 6, 32), "f2")
    texture = upload(array, "texture", -3)
    assert "destination  rgba16uint texture with packed_dim=-3" in str(restride.explain(texture, target="vulkan"))
    unpacking = restride.explain(texture, out=upload(array))
    assert "destination  buffer" in str(unpacking)
    assert "var<workgroup>" in unpacking.source


def test_empty_tensors():
    run_python("""
        import numpy as np, restride, restride.vulkan
        for storage in ("buffer", "texture"):
            empty = restride.vulkan.upload(np.zeros((3, 0, 2), "f4"), storage)
            full = restride.vulkan.upload(np.ones((3, 1, 2), "f4"), storage)
            assert restride.permute_copy(empty, (2, 0, 1)).numpy().shape == (2, 3, 0)
            assert restride.slice_copy(full, 0, 2, 2, dtype="float16").numpy().shape == (0, 1, 2)
            restride.copyto(empty, full)
            assert restride.cat([empty, full, empty], 1).numpy().all()
    """)


def test_buffers_past_one_binding_and_one_dimension_of_workgroups():
    run_python("""
        import numpy as np, restride, restride.vulkan
        from restride.backends.vulkan.device import open_device
        device = open_device()
        device.binding_bytes = min(device.binding_bytes, 1 << 27)
        array = np.arange(5795 * 5797, dtype="u4").reshape(5795, 5797)
        assert array.nbytes > device.binding_bytes
        tensor = restride.vulkan.upload(array)
        assert np.array_equal(restride.select_copy(tensor, 1, -1).numpy(), array[:, -1])
        assert np.array_equal(restride.transpose_copy(tensor, 0, 1).numpy(), array.T)
        small = array.view("u1").reshape(-1)[: 65536 * 512 + 3]
        assert np.array_equal(restride.flip(restride.vulkan.upload(small), (0,)).numpy(), small[::-1])
    """)


def test_what_the_device_cannot_hold(device):
    too_wide, one = np.zeros((1, 4 * device.max_texels + 1), "u1"), upload(np.zeros(1, "f4"))
    with pytest.raises(ValueError, match=f"limit on vulkan:0 is {device.max_texels} to a side, so use a buffer"):
        upload(too_wide, "texture")
    with pytest.raises(ValueError, match="to a side"):
        restride.transpose_copy(upload(too_wide[:, :-1], "texture"), 0, 1)
    with pytest.raises(ValueError, match=f"limit on vulkan:0 is {device.max_bytes}"):
        restride.expand_copy(one, (1 << 58,))
    with pytest.raises(ValueError, match=f"limit on vulkan:0 is {device.max_bytes}"):
        upload(np.broadcast_to(np.float32(0), (1 << 58,)))


@pytest.mark.parametrize(
    ("array", "options", "error", "message"),
    [
        (np.zeros(3), {"storage": "image"}, ValueError, "'buffer' or 'texture'"),
        (np.zeros(3), {"storage": "texture"}, TypeError, "1, 2 or 4 bytes"),
        (np.zeros((1,) * 5, "u1"), {"storage": "texture"}, ValueError, "rank 0 to 4"),
        (np.zeros(3, "u1"), {"storage": "texture", "packed_dim": -4}, ValueError, r"-3 \(channels\)"),
        (np.zeros(3, "u1"), {"storage": "texture", "packed_dim": "c"}, TypeError, "not an integer"),
        (np.zeros(3, "V17"), {}, TypeError, "1 to 16"),
        (np.zeros(3, object), {}, TypeError, "references"),
        (np.zeros(3, np.dtype("u1,u4", align=True)), {}, TypeError, "gaps"),
        ([1, 2], {}, TypeError, "is a list"),
        (np.zeros(3), {"device": 99}, ValueError, "there is vulkan:0"),
    ],
)
def test_bad_uploads(array, options, error, message):
    with pytest.raises(error, match=message):
        upload(array, **options)


def test_nothing_crosses_to_the_host_unasked():
    tensor = upload(np.zeros(3, "f4"))
    with pytest.raises(ValueError, match="expected a host array"):
        upload(tensor)
    with pytest.raises(TypeError, match="scale is on vulkan:0"):
        restride.contiguous(tensor, scale=tensor)
    for convert in (np.asarray, pickle.dumps):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            convert(tensor)


def test_tensors_on_different_devices():
    twice = devices.adapters()[:1] * 2
    with mock.patch.object(devices, "adapters", lambda: twice), mock.patch.dict(devices._devices):
        assert [line.split()[0] for line in adapter_names()] == ["vulkan:0", "vulkan:1"]
        first, second = upload(np.zeros(3, "f4")), upload(np.arange(3, dtype="f4"), device=" Vulkan:1")
        assert restride.flip(second, (0,)).numpy().tolist() == [2, 1, 0]
        with pytest.raises(ValueError, match="dst is on vulkan:0: expected vulkan:1"):
            restride.copyto(first, second)
        with pytest.raises(ValueError, match=r"tensors\[1\] is on vulkan:1"):
            restride.cat([first, second])


def test_a_forked_child_is_refused():
    tensor = upload(np.zeros(3))
    with mock.patch("os.getpid", return_value=-1), pytest.raises(RuntimeError, match="'spawn'"):
        tensor.numpy()


def test_a_missing_driver(tmp_path):
    source = """
        import numpy as np, restride.vulkan
        assert restride.vulkan.adapter_names() == []
        try:
            restride.vulkan.upload(np.zeros(3))
        except RuntimeError as error:
            print(error)
    """
    missing = tmp_path / "none.json"
    assert "no Vulkan driver" in run_python(source, VK_ICD_FILENAMES=missing, VK_DRIVER_FILES=missing)


def test_the_benchmark(capsys, device):
    from restride.cli.bench.vulkan import run

    run(quick=True, as_json=True, match="square_in_cache")
    report = json.loads(capsys.readouterr().out)
    assert report["software"] == device.is_software
    assert set(report["results"][0]["cases"][0]["seconds"]) == {"copy", "restride", "naive"}
    run(quick=True, as_json=False, match="pack_channels")
    assert ("software" in capsys.readouterr().out) == device.is_software


@pytest.mark.parametrize("folder", [None, "", "relative"])
def test_listing_adapters_prints_no_complaint_and_leaves_the_environment(folder):
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    environment |= {} if folder is None else {"XDG_RUNTIME_DIR": folder}
    source = "import os; from restride.cli.describe import info; info(); print(os.environ.get('XDG_RUNTIME_DIR'))"
    result = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    assert "vulkan:0" in result.stdout and result.stdout.splitlines()[-1] == str(folder)
    assert "XDG_RUNTIME_DIR" not in result.stderr
