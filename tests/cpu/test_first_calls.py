"""What a new process imports and compiles."""

from support.processes import run_python

TRANSPOSE = """
    import numpy as np, restride
    from restride.backends.cpu import toolbox

    def transposes(side, count):
        \"""The kinds of kernel that are loaded afterwards.\"""
        array = np.arange(side * side, dtype="u4").reshape(side, side)
        for _ in range(count):
            result = restride.permute_copy(array, (1, 0))
        assert np.array_equal(result, array.T)
        print(*sorted({kernel.kind for kernel, *_ in toolbox._kernels}))
"""


def test_a_kernel_is_compiled_once_it_pays_and_then_comes_from_the_disk_at_once(tmp_path):
    first = run_python(TRANSPOSE + "\n    transposes(200, 3), transposes(200, 300)", RESTRIDE_CACHE_DIR=tmp_path)
    assert first.splitlines() == ["generic", "generic transpose"]
    assert run_python(TRANSPOSE + "\n    transposes(200, 1)", RESTRIDE_CACHE_DIR=tmp_path) == "transpose"


def test_a_large_copy_compiles_first_and_so_do_many_small_ones_in_one_call(tmp_path):
    source = """
    transposes(3001, 1)
    restride.stack([np.ones(60_000, "u1")[::-1]] * 400)
    transposes(3001, 1)
    """
    alone, later = run_python(TRANSPOSE + source, RESTRIDE_CACHE_DIR=tmp_path).splitlines()
    assert (alone, later) == ("transpose", "generic shuffle transpose")


def test_ml_dtypes_is_imported_only_for_its_types(tmp_path):
    source = """
        import sys, numpy as np, restride
        array = np.ones((40, 64), "f4")
        restride.stack([restride.permute_copy(array, (1, 0), dtype="float16", scale=2), array.T])
        restride.pad(array, (1, 1), value=2.5), restride.index_select(array, 0, [1]), restride.explain(array)
        restride.quantize(array, "int8"), restride.quantize(array, "q8_0")
        np.save(sys.argv[1], array), restride.convert(sys.argv[1], sys.argv[1], restride.rules.cast("float16"))
        print("ml_dtypes" in sys.modules, restride.contiguous(array, dtype=" BFloat16").dtype)
    """
    assert run_python(source, tmp_path / "array.npy") == "False bfloat16"


def test_a_call_that_has_worked_goes_on_working_while_python_exits(tmp_path):
    """There, first its kernel and then the cache of repeated calls become due, and neither can be compiled."""
    source = """
        import os, numpy as np, restride

        class Last:
            def __init__(self):
                self.array, self.write = np.arange(90_000, dtype="u4").reshape(300, 300), os.write
                self.permute, self.expected = restride.permute_copy, self.array.T.tobytes()
                self.permute(self.array, (1, 0))

            def __del__(self):
                for _ in range(1100):
                    result = self.permute(self.array, (1, 0))
                self.write(1, b"same" if result.tobytes() == self.expected else b"different")

        last = Last()
    """
    assert run_python(source, RESTRIDE_CACHE_DIR=tmp_path) == "same"
