"""Linking, the disk cache, and what restride asks of the system."""

import ctypes
import importlib
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import restride
from restride import system
from restride.jit import cache, compiler
from restride.jit.target import host_target

# Only its lowest byte is touched, so on Windows it faults unless the pages above are probed first.
LARGE_FRAME = """
    define i32 @deep() nounwind {
      %frame = alloca [200000 x i8], align 64
      store volatile i8 7, ptr %frame
      %byte = load volatile i8, ptr %frame
      %number = zext i8 %byte to i32
      ret i32 %number
    }
"""


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    folder = tmp_path / "größe 行列"
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(folder))
    return folder


def test_a_large_frame_on_a_new_thread():
    function = ctypes.CFUNCTYPE(ctypes.c_int)(compiler.load(LARGE_FRAME, host_target(), "deep"))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(function).result() == 7


def test_a_second_process_finds_the_code_on_disk(cache_folder):
    compiler.load_generated("from the first process", lambda: LARGE_FRAME, host_target(), "deep")
    source = (
        "import ctypes; from restride.jit import compiler, target;"
        "address = compiler.load_generated('from the first process', None, target.host_target(), 'deep');"
        "raise SystemExit(ctypes.CFUNCTYPE(ctypes.c_int)(address)())"
    )
    emulator = shlex.split(os.environ.get("RESTRIDE_TEST_EMULATOR", ""))
    result = subprocess.run([*emulator, sys.executable, "-c", source], capture_output=True)
    assert result.returncode == 7, result.stderr


def test_the_cache_is_binary_and_survives_a_file_that_is_open(cache_folder):
    cache.write("key", content := b"\n\r\n\x1a\0")
    with open(cache_folder / "key.kernel", "rb"):
        cache.write("key", content)
    assert cache.read("key") == content and os.listdir(cache_folder) == ["key.kernel"]


def let_everyone_write(folder):
    if sys.platform != "win32":
        return folder.chmod(0o777)
    security, descriptor, access_list = ctypes.WinDLL("advapi32"), ctypes.c_void_p(), 4
    everyone_may_do_all = "D:(A;;FA;;;WD)"
    assert security.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        everyone_may_do_all, 1, ctypes.byref(descriptor), None
    )
    assert security.SetFileSecurityW(str(folder), access_list, descriptor)


def test_a_cache_that_others_can_write_is_not_used(cache_folder):
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    let_everyone_write(cache_folder)
    assert cache.read("key") is None


def test_cpus_and_memory_are_known():
    assert 1 <= system.usable_cpus() <= os.cpu_count()
    assert 10e6 < system.peak_memory_bytes() < 1e12


def test_a_32_bit_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    monkeypatch.delitem(sys.modules, "restride.system")
    with pytest.raises(ImportError, match="needs a 64-bit Python"):
        importlib.import_module("restride.system")


@pytest.mark.skipif(sys.platform == "linux", reason="groups work here")
def test_a_group_needs_linux():
    with pytest.raises(NotImplementedError, match="need Linux"):
        restride.Group("a", 0, 1)
