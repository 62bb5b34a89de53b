"""The host's time for a CUDA call, against a driver that does nothing. It needs a C compiler and no GPU.

The arrays are stand-ins too: a little of CuPy, and host tensors that say they are on a GPU. So a result costs what
those take to allocate, and not what CuPy's or torch's allocator does.
"""

import ctypes
import functools
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import restride
from restride.runtime import context
from restride.runtime.native import arrays as native_arrays

DRIVER = """
#include <stdint.h>
#include <string.h>
static char pinned[4096];
static int nothing(void) { return 0; }
static int handle(uint64_t *place) { *place = 1; return 0; }
static int attribute(int *place, int which) { *place = which == 75 ? 9 : 0; return 0; }
static int version(int *place) { *place = 13000; return 0; }
static int memory(void **place) { *place = pinned; return 0; }
int cuGetProcAddress_v2(const char *name, void **place, int release, uint64_t flags, int *status) {
    *place = strstr(name, "GetProcAddress") ? (void *)cuGetProcAddress_v2
        : strstr(name, "GetAttribute") ? (void *)attribute
        : strstr(name, "GetVersion") ? (void *)version
        : strstr(name, "cuMemHost") ? (void *)memory
        : strstr(name, "Retain") || strstr(name, "GetCurrent") || strstr(name, "cuModule") ? (void *)handle
        : (void *)nothing;
    if (status) *status = 0;
    return 0;
}
int (*export_from_torch)(void *, int32_t *);
int export_as_cuda(void *tensor, int32_t *place) {
    int status = export_from_torch(tensor, place);
    place[2] = 2, place[3] = 0;
    return status;
}
"""
SIZES, ROUNDS = 2000, 5


class Device:
    id = 0

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass


class ndarray:
    device, data = Device(), SimpleNamespace(ptr=1 << 40)

    def __init__(self, shape, dtype, address=3 << 40):
        self.shape, self.dtype, self.data = shape, dtype, SimpleNamespace(ptr=address)
        self.strides = strides_of(shape, dtype.itemsize)


@functools.cache
def strides_of(shape, itemsize):
    return tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def install_stand_ins():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-O2", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-"]
        subprocess.run(command, input=DRIVER.encode(), check=True)
        driver = ctypes.CDLL(path)
    stream = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(runtime=SimpleNamespace(is_hip=False), get_current_stream=lambda: stream)
    sys.modules["cupy"] = SimpleNamespace(ndarray=ndarray, empty=ndarray, cuda=cuda)

    context.load_parts(context.VIEW)
    known, empty = native_arrays._Torch(native_arrays._TORCH), torch.empty
    ctypes.c_void_p.in_dll(driver, "export_from_torch").value = known.export
    known.export = ctypes.cast(driver.export_as_cuda, ctypes.c_void_p).value
    torch.Tensor.is_cpu, torch.Tensor.is_cuda, torch.Tensor.device = False, True, torch.device("cuda", 0)
    torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice = {0: 0}.get, int
    torch._C._dynamo.guards._empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cpu
    torch.empty = lambda *shape, device=None, **options: empty(*shape, **options)


def cupy_array(*shape, dtype="float32"):
    return ndarray(shape, np.dtype(dtype), random.randrange(1 << 10) << 30)


def torch_array(*shape, dtype="float32"):
    return torch.empty(shape, dtype=getattr(torch, dtype))


def jobs(new):
    """Each takes two extents, and gives the call."""
    call = functools.partial
    return {
        "transpose, out=": lambda m, n: call(restride.transpose_copy, new(m, n), 0, 1, out=new(n, m)),
        "transpose": lambda m, n: call(restride.transpose_copy, new(m, n), 0, 1),
        "HWC to CHW, cast and scale": lambda m, n: call(
            restride.permute_copy, new(m, n, 3, dtype="uint8"), (2, 0, 1), dtype="float16", scale=1 / 255
        ),
        "slice": lambda m, n: call(restride.slice_copy, new(m, n), 1, 1, -1),
        "copyto": lambda m, n: call(restride.copyto, new(m, n), new(m, n)),
        "cat": lambda m, n: call(restride.cat, [new(4, m, 16), new(4, 1, 16)], 1),
        "pad": lambda m, n: call(restride.pad, new(m, n), (2, 2, 2, 2)),
        "index_select": lambda m, n: call(restride.index_select, new(m, 64), 0, new(n, dtype="int64")),
        "index_select, index on the host": lambda m, n: call(restride.index_select, new(m, 64), 0, np.arange(n) % m),
    }


def each_time(calls):
    for call in calls:
        start = time.perf_counter()
        call()
        yield 1e6 * (time.perf_counter() - start)


def main():
    install_stand_ins()
    table, extent = Table("us", "repeated", "new size", "slow %", box=None), functools.partial(random.randint, 20, 300)
    random.seed(0)
    for library, new in {"torch": torch_array, "CuPy": cupy_array}.items():
        for name, job in jobs(new).items():
            rounds = [list(each_time([job(extent(), extent()) for _ in range(SIZES)])) for _ in range(ROUNDS)]
            repeated = min(np.median(list(each_time([job(200, 120)] * SIZES))) for _ in range(ROUNDS))
            # A size is slow if it has to be traced, or needs a kernel of its own.
            slow = " ".join(f"{100 * np.mean(np.array(times) > 200):.1f}" for times in rounds)
            table.add_row(f"{library}: {name}", f"{repeated:.1f}", f"{min(map(np.median, rounds)):.1f}", slow)
    Console().print(table)


if __name__ == "__main__":
    main()
