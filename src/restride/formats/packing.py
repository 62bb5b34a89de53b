"""Where each bit of each code lies in the quantised data, and the generated code that puts it there.

A pack is the smallest run of codes along the last dim that fills whole items of the data. Its order is a layout:

    BitField(4, Layout(2, 1))            # MXFP4: two codes to a byte, low half first
    BitField(4, Layout((2, 4), (4, 1)))  # AWQ: codes 0 to 7 in the nibbles 0, 4, 1, 5, 2, 6, 3, 7
    BitField(4, Layout((16, 2), (2, 1))) # GGUF: code j shares a byte with code j + 16
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.jit.code import Value
from restride.layout.core import Layout, static_leaves


class BitField(NamedTuple):
    """1, 2, 4 or 8 bits of every code. Those of code j lie `order(j) * bits` bits after the pack's byte `start`."""

    bits: int
    order: Layout
    start: int = 0


class Packing:
    """`fields` take a code's bits from the lowest up. `nbytes` is needed only if a pack ends in something else.

    In generated code, each code is a byte whose unused bits are 0.
    """

    def __init__(self, *fields: BitField, nbytes: int = 0) -> None:
        self.fields = fields
        self.codes = functools.reduce(operator.mul, (extent for extent, _ in static_leaves(fields[0].order)), 1)
        self._slots = [[field.order(code) for code in range(self.codes)] for field in fields]
        if any(sorted(slots) != list(range(self.codes)) for slots in self._slots):
            raise ValueError(f"{fields} leave gaps or overlap: expected each order to permute the {self.codes} codes")
        self.nbytes = max(nbytes, *(field.start + self.field_bytes(field) for field in fields))

    def field_bytes(self, field: BitField) -> int:
        return self.codes * field.bits // 8

    def pack_vector(self, codes: Value) -> list[Value]:
        """The bytes of each field, from a vector with the codes of whole packs."""
        packed = []
        for field, slots, low_bit in self._each_field(codes.type.lanes):
            bits = codes if len(self.fields) == 1 else codes >> low_bit & (1 << field.bits) - 1
            bits = bits.shuffle(sorted(range(len(slots)), key=slots.__getitem__))
            # Each round joins neighbours into a byte.
            for width in _widths(field):
                pairs = bits.as_units(2)
                bits = (pairs | pairs >> 8 - width).resize(8)
            packed.append(bits)
        return packed

    def unpack_vector(self, packed: Sequence[Value]) -> Value:
        lanes, parts = packed[0].type.lanes * 8 // self.fields[0].bits, []
        for bits, (field, slots, low_bit) in zip(packed, self._each_field(lanes)):
            for width in reversed(_widths(field)):
                wide = bits.resize(16)
                bits = ((wide | wide << 8 - width) & ((1 << width) - 1) * 0x0101).as_units(1)
            parts.append(bits.shuffle(slots) << low_bit)
        return functools.reduce(operator.or_, parts)

    def pack_scalars(self, codes: Sequence[Value]) -> list[Value]:
        """As `pack_vector` for a packing of one field, but with a scalar for each code and for each byte."""
        ((field, slots, _),) = self._each_field(len(codes))
        data = [codes[0].like(0)] * (len(codes) * field.bits // 8)
        for code, slot in zip(codes, slots):
            data[slot * field.bits // 8] |= code << slot * field.bits % 8
        return data

    def unpack_scalars(self, data: Sequence[Value]) -> list[Value]:
        ((field, slots, _),) = self._each_field(len(data) // self.nbytes * self.codes)
        return [data[slot * field.bits // 8] >> slot * field.bits % 8 & (1 << field.bits) - 1 for slot in slots]

    def _each_field(self, count: int) -> Iterator[tuple[BitField, list[int], int]]:
        """Each field, the slot in it of each of `count` codes, and the lowest bit of a code that it holds."""
        low_bit = 0
        for field, slots in zip(self.fields, self._slots):
            yield field, [first + slot for first in range(0, count, self.codes) for slot in slots], low_bit
            low_bit += field.bits


def _widths(field: BitField) -> list[int]:
    return [width for width in (1, 2, 4) if width >= field.bits]


ONE_TO_A_BYTE = Packing(BitField(8, Layout(1, 1)))
