"""Lazy tensors that take integers of a few bits out of int32s, or put them in."""

import math
from collections.abc import Sequence

import numpy as np

from restride.files.lazy import Lazy
from restride.files.tiles import Box, dense, with_dim
from restride.layout.rounding import ceil_div

WORD, _UNSIGNED, _BYTE = np.dtype("<i4"), np.dtype("<u4"), np.dtype(np.int8)
# The nibbles of an int32 that hold AWQ's codes 0 to 7.
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_LOW_NIBBLES = 0x0F0F0F0F


class Unpacked(Lazy):
    """`count` codes along `dim`, as int8s from which half their range is subtracted.

    They fill the words from the lowest bit up, unless `slots` gives each a place in its word. `added` is added to each
    first, and wraps around.
    """

    def __init__(self, words: Lazy, dim: int, bits: int, count: int, slots: Sequence[int] = (), added: int = 0) -> None:
        super().__init__((*words.shape[:dim], count, *words.shape[dim + 1 :]), _BYTE, words.order, 4)
        self.words, self.dim, self.bits, self.added = words, dim, bits, added
        # Codes of 3 bits cross from one word to the next, and repeat after three.
        self.slots = slots or range(32 // math.gcd(32, bits))

    def read(self, box: Box) -> np.ndarray:
        indices, period, step = box[self.dim], len(self.slots), len(self.slots) * self.bits // 32
        first, last = indices.start // period, ceil_div(indices.stop, period)
        words = self.words.read(with_dim(box, self.dim, range(first * step, last * step)))
        words = words.view(_UNSIGNED).swapaxes(0, self.dim)
        codes = np.empty_like(words, np.uint8, shape=((last - first) * period, *words.shape[1:]))
        for at, slot in enumerate(self.slots):
            word, shift = divmod(slot * self.bits, 32)
            codes[at::period] = words[word::step] >> shift
            if shift + self.bits > 32:
                codes[at::period] |= (words[word + 1 :: step] << 32 - shift).astype(np.uint8)
        codes += self.added
        codes &= (1 << self.bits) - 1
        codes -= 1 << self.bits - 1
        return codes[indices.start - first * period :][: len(indices)].swapaxes(0, self.dim).view(_BYTE)


class PackedRows(Lazy):
    """compressed-tensors' zero points: each word has those of eight rows, plus 8."""

    def __init__(self, input: Lazy) -> None:
        *outer, rows, columns = input.shape
        super().__init__((*outer, ceil_div(rows, 8), columns), WORD, input.order, 8 * input.element_bytes)
        self.input = input

    def read(self, box: Box) -> np.ndarray:
        rows = range(self.input.shape[-2])[8 * box[-2].start : 8 * box[-2].stop]
        codes = (self.input.read((*box[:-2], rows, box[-1])) + 8 & 15).astype(_UNSIGNED)
        words = np.zeros(tuple(map(len, box)), _UNSIGNED)
        for at in range(8):
            words[..., : len(rows[at::8]), :] |= codes[..., at::8, :] << 4 * at
        return words.view(WORD)


class TransposedAwq(Lazy):
    """AWQ's words, each with eight outputs of one input, as int4's data: eight inputs of one output."""

    def __init__(self, words: Lazy) -> None:
        super().__init__((words.shape[1] * 8, words.shape[0] // 8), WORD, words.order[::-1], 12)
        self.words = words

    def read(self, box: Box) -> np.ndarray:
        rows, columns = box
        cover = range(8 * columns.start, 8 * columns.stop), range(rows.start // 8, ceil_div(rows.stop, 8))
        words = self.words.read(cover).view(_UNSIGNED)
        even, odd = words[0::2], words[1::2]
        # Swap the high nibbles of even inputs with the low ones of odd inputs. Then only whole bytes have to move.
        low, high = halves = np.empty((2, *even.shape), _UNSIGNED)
        np.right_shift(even, 4, out=low)
        low ^= odd
        low &= _LOW_NIBBLES
        np.bitwise_xor(odd, low, out=high)
        low <<= 4
        low ^= even
        pairs = halves.view(np.uint8).reshape(2, *even.shape, 2, 2)
        # Half h of a word's byte 2a + b holds output 4b + 2h + a.
        result = dense(pairs.transpose(2, 4, 0, 3, 1)).reshape(-1, len(even)).view(WORD)
        return result[rows.start % 8 :][: len(rows)]


class Bytes(Lazy):
    """The bytes of each element, along the last dim."""

    def __init__(self, input: Lazy, dtype: np.dtype) -> None:
        super().__init__((*input.shape[:-1], input.shape[-1] * input.dtype.itemsize), dtype, input.order, 0)
        self.input = input

    def read(self, box: Box) -> np.ndarray:
        size, indices = self.input.dtype.itemsize, box[-1]
        array = dense(self.input.read((*box[:-1], range(indices.start // size, ceil_div(indices.stop, size)))))
        return array.view(self.dtype)[..., indices.start % size :][..., : len(indices)]
