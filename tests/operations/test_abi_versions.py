"""A library whose C structs may have changed is refused before any of them is read."""

import ctypes

import numpy as np
import pytest

import restride
from restride.arrays.abi import capsule_pointer

from support.processes import run_python


def test_an_unknown_numpy_fails_the_import():
    message = run_python("""
        import ctypes, numpy as np, ml_dtypes

        # A table with only the function that gives the version: any other entry would crash.
        version = ctypes.CFUNCTYPE(ctypes.c_uint)(lambda: 0x03000000)
        table = (ctypes.c_void_p * 400)(ctypes.cast(version, ctypes.c_void_p))
        new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
        np._core._multiarray_umath._ARRAY_API = new_capsule(table, None, None)
        try:
            import restride
        except ImportError as error:
            print(error)
    """)
    assert "C ABI version 0x3000000" in message and "expected 0x2000000" in message


def test_a_capsule_of_an_unknown_version_is_refused():
    class Future:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            capsule = np.ones(2).__dlpack__(**options)
            ctypes.c_uint32.from_address(capsule_pointer(capsule, b"dltensor_versioned")).value = 2
            return capsule

    for call in (restride.contiguous, restride.from_dlpack, lambda array: restride.copyto(array, 1)):
        with pytest.raises(TypeError, match="it exports version 2: expected version 1"):
            call(Future())


@pytest.mark.parametrize("offers_earlier", [False, True])
def test_torchs_exchange_api_is_used_only_in_a_known_version(offers_earlier):
    source = """
        import ctypes, sys, numpy as np, torch, restride
        from restride.arrays.abi import exchange_api

        # Version 2.0, a link to torch's own table or none, and functions that would crash.
        table = (ctypes.c_uint64 * 8)(2, exchange_api(torch.Tensor) * (sys.argv[1] == "True"), *[8] * 6)
        new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
        name = b"dlpack_exchange_api"
        torch.Tensor.__dlpack_c_exchange_api__ = new_capsule(table, name, None)
        assert restride.flip(np.arange(2), (0,)).tolist() == [1, 0]
        try:
            print(restride.flip(torch.arange(2), (0,)).tolist())
        except TypeError as error:
            print(error)
    """
    expected = "[1, 0]" if offers_earlier else "torch.Tensor has version 2 of DLPack's exchange API"
    assert run_python(source, offers_earlier).startswith(expected)
