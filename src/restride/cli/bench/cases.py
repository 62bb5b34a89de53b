"""What is measured."""

import importlib
import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride.arrays.dtypes import to_dtype, to_torch


@dataclass(frozen=True)
class Case:
    """Make a C-ordered array, apply `index`, transpose by `permutation`, and copy that to C order as `cast`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    permutation: tuple[int, ...] | None = None
    index: tuple[Any, ...] = (...,)
    cast: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * to_dtype(self.dtype).itemsize

    @property
    def result_dtype(self) -> np.dtype:
        return to_dtype(self.cast or self.dtype)

    def view(self, base: np.ndarray) -> np.ndarray:
        indexed: np.ndarray = base[self.index]
        return indexed.transpose(self.permutation) if self.permutation else indexed


def as_tensor(array: np.ndarray) -> Any:
    """A torch tensor on the array's memory. `torch.from_numpy` alone refuses bfloat16 and float8."""
    bits = array.view(f"i{min(array.itemsize, 8)}")
    return importlib.import_module("torch").from_numpy(bits).view(to_torch(array.dtype))


# Shapes from, or modelled on, public reports of slow copies, and a few classic ones.
WORKLOADS = (
    Case("coco_hwc_chw", (1366, 800, 3), "float64", (2, 0, 1)),
    Case("packed_to_planar", (1, 1080, 1920, 3), "uint8", (0, 3, 1, 2)),
    Case("to_tensor", (224, 224, 3), "uint8", (2, 0, 1), cast="float32"),
    Case("yolo_bgr_nchw", (8, 640, 640, 3), "uint8", (0, 3, 1, 2), index=np.s_[..., ::-1], cast="float16"),
    Case("bgr_flip_large", (1371, 2048, 3), "uint8", index=np.s_[..., ::-1]),
    Case("hflip_planar", (3, 520, 520), "uint8", index=np.s_[..., ::-1]),
    Case("nhwc_nchw_diffusers", (1, 256, 256, 256), "bfloat16", (0, 3, 1, 2)),
    Case("batched_transpose_bf16", (10, 128, 30, 124), "bfloat16", (0, 1, 3, 2)),
    Case("ort_reverse_3d", (255, 2272, 32), "float32", (2, 1, 0)),
    Case("attention_heads", (8, 1024, 16, 64), "bfloat16", (0, 2, 1, 3)),
    Case("kv_nhd_hnd", (2048, 16, 8, 128), "bfloat16", (0, 2, 1, 3)),
    Case("kv_select_hnd_nhd", (2, 1024, 8, 16, 128), "bfloat16", (0, 2, 1, 3), index=np.s_[0,]),
    Case("stereo_deinterleave", (1440000, 2), "float32", (1, 0)),
    Case("whisper_drop_frame", (201, 3001), "float32", index=np.s_[..., :-1]),
    Case("nifti_f_to_c", (256, 512, 512), "int16", (2, 1, 0)),
    Case("fits_reorder_byteswap", (8192, 8192), ">f4", (1, 0), cast="float32"),
    Case("zarr_chunk", (1, 4096, 4096), "uint8", (2, 1, 0)),
    Case("tall_f_to_c", (65536, 128), "float64", (1, 0)),
    Case("qubits_22", (2,) * 22, "float64", (*range(0, 22, 2), *range(1, 22, 2))),
    Case("pixel_unshuffle_2", (1, 3, 128, 2, 128, 2), "float32", (0, 1, 3, 5, 2, 4)),
    Case("qwen_patchify", (8, 3, 37, 2, 14, 37, 2, 14), "float32", (0, 2, 5, 3, 6, 1, 4, 7)),
    Case("fp8_transpose", (32768, 8192), "float8_e4m3fn", (1, 0)),
    Case("step2_slice", (9000, 9000), "float64", (1, 0), index=np.s_[::2, ::2]),
    Case("square_in_cache", (256, 256), "float32", (1, 0)),
    Case("square_pow2", (4096, 4096), "float32", (1, 0)),
    Case("square_odd", (5001, 5003), "float32", (1, 0)),
    Case("mlp_weight_bf16", (4096, 14336), "bfloat16", (1, 0)),
    Case("planar_to_packed", (3, 1080, 1920), "uint8", (1, 2, 0)),
    Case("rotate_rgb", (1080, 1920, 3), "uint8", (1, 0, 2)),
    Case("short_dims_6d", (14, 17, 19, 13, 21, 15), "float32", (4, 1, 5, 0, 3, 2)),
)

_RANDOM_DTYPES = ("uint8", "float16", "float32", "float64", "complex128")


def random_suite(seed: int, count: int, largest: int = 200_000_000) -> list[Case]:
    """Permutations of rank 2-8 with odd extents and elements of 1-16 bytes, from 100 KB up, even in log of size."""
    generator = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        rank, dtype = generator.randint(2, 8), _RANDOM_DTYPES[len(cases) % len(_RANDOM_DTYPES)]
        elements = 100_000 * (largest / 100_000) ** generator.random() / np.dtype(dtype).itemsize
        weights = [generator.uniform(0.3, 1) for _ in range(rank)]
        shape = tuple(max(3, round(elements ** (weight / sum(weights))) | 1) for weight in weights)
        permutation = tuple(generator.sample(range(rank), rank))
        case = _permuted(shape, dtype, permutation)
        if 100_000 <= case.nbytes <= largest and permutation != tuple(range(rank)):
            cases.append(case)
    return cases


def large_suite(seed: int, count: int, nbytes: int = 200_000_000) -> list[Case]:
    """Permutations of float32 tensors of about `nbytes`, of rank 2-6, with extents from 4 to 2500 where that fits."""
    generator = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        rank = 2 + len(cases) % 5
        # Two extents of 2500 make only 25 MB, so a matrix has longer ones.
        longest = 2500 if rank > 2 else 25_000
        shape = [round(4 * (longest / 4) ** generator.random()) for _ in range(rank - 1)]
        shape.append(nbytes // 4 // math.prod(shape))
        permutation = tuple(generator.sample(range(rank), rank))
        if 4 <= shape[-1] <= longest and permutation != tuple(range(rank)):
            cases.append(_permuted(tuple(shape), "float32", permutation))
    return cases


def cached_suite(seed: int, count: int) -> list[Case]:
    """Transposes of 32 KB to 4 MB, of elements of 1-16 bytes. Every other one has sides that are powers of two."""
    generator = random.Random(seed)
    cases = []
    for number in range(count):
        dtype = _RANDOM_DTYPES[number % len(_RANDOM_DTYPES)]
        elements = (32 << 10) * 128 ** generator.random() / np.dtype(dtype).itemsize
        rows = math.sqrt(elements) * 3 ** generator.uniform(-1, 1)
        sides = [round(side) if number % 2 else 1 << round(math.log2(side)) for side in (rows, elements / rows)]
        cases.append(_permuted(tuple(sides), dtype, (1, 0)))
    return cases


def short_suite(seed: int, count: int) -> list[Case]:
    """Permutations of 200 KB to 4 MB whose extents are odd, from 3 to 21."""
    generator = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        shape = tuple(generator.randrange(3, 22, 2) for _ in range(generator.randint(4, 7)))
        permutation = tuple(generator.sample(range(len(shape)), len(shape)))
        case = _permuted(shape, _RANDOM_DTYPES[len(cases) % len(_RANDOM_DTYPES)], permutation)
        if 200_000 <= case.nbytes <= 4_000_000 and list(permutation) != sorted(permutation):
            cases.append(case)
    return cases


def _permuted(shape: tuple[int, ...], dtype: str, permutation: tuple[int, ...]) -> Case:
    return Case(f"{dtype}_{'x'.join(map(str, shape))}_{''.join(map(str, permutation))}", shape, dtype, permutation)
