"""Random calls of the operations that NumPy and torch spell in many ways, checked on any device against those two."""

import math

import numpy as np
import torch

import restride

from support.guarded import assert_same_bits, bits
from support.strategies import for_details, random_placement, random_shape


class Host:
    """Says how arrays get to a device and back. A subclass stands for a GPU."""

    dtypes = ("u1", "f2", "f4", "f8", "c16", "V3", "V12", "V300")

    def put(self, array):
        return array

    def get(self, array):
        return array


class _Draw:
    def __init__(self, random, device, size):
        self.random, self.device, self.dtype = random, device, np.dtype(random.choice(device.dtypes))
        self.shape = tuple(extent or 1 for extent in random_shape(random, size)[:5]) or (4,)
        self.dim = random.randrange(len(self.shape))
        self.extent, self.numbers = self.shape[self.dim], np.random.default_rng(for_details(random).getrandbits(32))

    def array(self, shape, dtype=None, seed=0):
        dtype = np.dtype(dtype or self.dtype)
        return random_placement(self.random, shape, dtype.itemsize, writable=bool(seed)).build(dtype, seed)[0]

    def entries(self, values):
        """Maybe 32 bits wide, in Fortran's order, or on the device."""
        values = values if values.dtype == bool else values.astype(self.random.choice(["i4", "i8"]))
        values = np.asfortranarray(values) if self.random.random() < 0.3 else values
        return self.device.put(values) if self.random.random() < 0.6 else values

    def check(self, call, input, expected):
        """With a new result, and with an `out` of any strides."""
        given, out = self.device.put(input), self.device.put(self.array(expected.shape, seed=1))
        assert_same_bits(np.array(self.device.get(call(given))), expected.view(input.dtype))
        assert call(given, out=out) is out
        assert bits(self.device.get(out)).tobytes() == expected.tobytes()


def _gather(draw):
    shape = [draw.random.choice([extent, draw.random.randint(1, extent)]) for extent in draw.shape]
    shape[draw.dim] = draw.random.randint(1, 2 * draw.extent)
    varying = [draw.random.choice([extent, extent, 1]) for extent in shape]
    x, index = draw.array(draw.shape), np.broadcast_to(draw.numbers.integers(-draw.extent, draw.extent, varying), shape)
    part = bits(x)[tuple(slice(None if dim == draw.dim else extent) for dim, extent in enumerate(shape))]
    given = index if draw.random.random() < 0.4 else draw.entries(index)
    draw.check(
        lambda x, **out: restride.gather(x, draw.dim, given, **out), x, np.take_along_axis(part, index, draw.dim)
    )


def _any_index(draw):
    if draw.random.random() < 0.4:
        return draw.numbers.random(draw.shape[draw.dim : draw.dim + draw.random.randint(1, 2)]) < 0.6
    rows = draw.random.randint(1, min(3, draw.extent))
    entries = draw.numbers.permutation(draw.extent)[: rows * draw.random.randint(1, draw.extent // rows)]
    return entries.reshape(draw.random.choice([(rows, -1), (-1, 1, rows), (-1,)]))


def _select(draw):
    x, index = draw.array(draw.shape), _any_index(draw)
    given, expected = draw.entries(index), bits(x)[(*[slice(None)] * draw.dim, index)].copy()
    draw.check(lambda x, **out: restride.index_select(x, draw.dim, given, **out), x, expected)


def _scatter(draw):
    dst, index = draw.array(draw.shape, seed=1), _any_index(draw)
    place, expected = (*[slice(None)] * draw.dim, index), bits(dst).copy()
    shape = [draw.random.choice([extent, extent, 1]) for extent in expected[place].shape]
    src = draw.array(tuple(shape[draw.random.choice([0, 0, 1, len(shape)]) :]))
    is_number = dst.dtype.kind != "V" and draw.random.random() < 0.4
    expected[place], dst = bits(np.array(7, dst.dtype) if is_number else src), draw.device.put(dst)
    restride.index_copyto(dst, draw.dim, draw.entries(index), 7 if is_number else draw.device.put(src))
    assert bits(draw.device.get(dst)).tobytes() == expected.tobytes()


def _repeat_interleave(draw):
    x, dim = draw.array(draw.shape), draw.random.choice([draw.dim, draw.dim, None])
    counts = draw.numbers.integers(0, 4, draw.random.choice([(), x.size if dim is None else draw.extent]))
    given = draw.entries(counts) if counts.ndim else int(counts)
    draw.check(lambda x, **out: restride.repeat_interleave(x, given, dim, **out), x, bits(x).repeat(counts, dim))


def _split(draw):
    x, size = draw.array(draw.shape), draw.random.randint(math.ceil(draw.extent / 9), draw.extent + 1)
    starts = range(size, draw.extent, size)
    if draw.random.random() < 0.5:
        starts = sorted(draw.random.randint(0, draw.extent) for _ in range(draw.random.randint(0, 4)))
        size = np.diff([0, *starts, draw.extent]).tolist()
    expected, x = np.split(bits(x), starts, draw.dim), draw.device.put(x)
    outs = [draw.device.put(draw.array(piece.shape, seed=1)) for piece in expected]
    for pieces in (restride.split_copy(x, size, draw.dim), restride.split_copy(x, size, draw.dim, out=outs), outs):
        found = [bits(draw.device.get(piece)) for piece in pieces]
        assert [(each.shape, each.tobytes()) for each in found] == [(each.shape, each.tobytes()) for each in expected]


def _im2col(draw):
    size, dilation, padding, stride = ([draw.random.randint(low, 3) for _ in range(2)] for low in (1, 1, 0, 1))
    image = [max(1, d * (k - 1) + 1 - 2 * p) + draw.random.randint(0, 9) for k, d, p in zip(size, dilation, padding)]
    x = draw.array((*[2] * draw.random.randint(0, 1), draw.random.randint(1, 3), *image))
    numbered = torch.arange(1.0, x.size + 1).view(x.shape)
    places = torch.nn.functional.unfold(numbered, size, dilation, padding, stride).long().numpy()
    expected = np.concatenate([bits(np.zeros(1, x.dtype)), bits(x).reshape(-1)])[places]
    draw.check(lambda x, **out: restride.im2col(x, size, dilation, padding, stride, **out), x, expected)


PORTED = {check.__name__[1:]: check for check in (_gather, _select, _scatter, _repeat_interleave, _split, _im2col)}


def check_random_call(random, name, device, size=3000):
    PORTED[name](_Draw(random, device, size))
