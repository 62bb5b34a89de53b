"""A layout as a grid of offsets, or a tile as a grid of threads: mode 0 runs down, and the other modes across."""

from __future__ import annotations

import colorsys
import html
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

from restride.layout.notation import Nested, flatten, format_nested, integer

if TYPE_CHECKING:
    from rich.text import Text

# A 128 x 128 tile. More is unreadable, and makes a notebook slow.
MAX_CELLS = 16_384

# In NVIDIA's shared memory, word n is in bank n % 32.
_BANKS, _BANK_BITS = 32, 32

# In pixels. A monospace character is about 0.6 of the font's size wide.
_FONT_SIZE = 13
_CHARACTER_WIDTH = 8
_CELL_HEIGHT = 26
_MARGIN = 8


class _Cell(NamedTuple):
    label: str
    colour: str


@dataclass(frozen=True)
class _Grid:
    title: str
    rows: list[list[_Cell]]

    @property
    def columns(self) -> int:
        return len(self.rows[0])

    @property
    def characters(self) -> int:
        """The length of the longest label or column number."""
        return max(len(str(self.columns - 1)), *(len(cell.label) for row in self.rows for cell in row))


def _grid(layout: Any, element_bits: SupportsIndex | None, tile: Nested | None) -> _Grid:
    """`layout` is a `Layout` or a `SwizzledLayout`, which import this module to draw themselves."""
    element_bits = None if element_bits is None else integer(element_bits, "banks")
    if element_bits is not None and element_bits < 1:
        raise ValueError(f"banks={element_bits} is not the number of bits in an element, such as 16 for float16")
    if tile is not None:
        if element_bits is not None:
            raise ValueError("banks colours by bank and tile colours by thread: expected only one of them")
        return _thread_grid(layout, tile)
    rows = _offset_rows(layout)
    lowest, highest = min(map(min, rows)), max(map(max, rows))

    def colour(offset: int) -> str:
        """By the bank of the element's first bit, or else from blue at the lowest offset to red at the highest."""
        if element_bits:
            # One hue for each 16 bytes, which is what a thread loads at most, and one shade for each bank in them.
            hue, shade = divmod(offset * element_bits // _BANK_BITS % _BANKS, 4)
            return _colour(hue / (_BANKS // 4), 0.66 + 0.07 * shade)
        return _colour(0.62 * (1 - (offset - lowest) / max(1, highest - lowest)), 0.78)

    return _Grid(str(layout), [[_Cell(str(offset), colour(offset)) for offset in row] for row in rows])


def _thread_grid(layout: Any, tile: Nested) -> _Grid:
    """The tile, with the first thread and value that `layout` puts at each place. A + says that there are more."""
    if not isinstance(layout.shape, tuple) or len(layout.shape) < 2:
        raise ValueError(f"{layout} has no modes for threads and for values: expected a shape such as (32,4)")
    by_thread = _offset_rows(layout)
    extents: list[Any] = list(flatten(tile))
    if not all(isinstance(extent, int) and extent > 0 for extent in extents) or math.prod(extents) > MAX_CELLS:
        raise ValueError(
            f"tile={format_nested(tile)}: expected static extents of 1 or more, and at most {MAX_CELLS:,} cells"
        )
    count = math.prod(extents)
    owners: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for thread, places in enumerate(by_thread):
        for value, place in enumerate(places):
            if not 0 <= place < count:
                raise ValueError(
                    f"{layout} reaches index {place}, outside tile={format_nested(tile)}, which has {count}"
                )
            owners[place].append((thread, value))

    def cell(pairs: list[tuple[int, int]]) -> _Cell:
        if not pairs:
            return _Cell("", _colour(0, 1))
        thread, value = pairs[0]
        # Neighbouring threads are 13/32 of the colour wheel apart. Warps differ in shade, and then slightly in hue.
        warp, lane = divmod(thread, 32)
        colour = _colour((lane * 13 + warp // 4 / 8) / 32 % 1, (0.77, 0.63, 0.84, 0.70)[warp % 4])
        return _Cell(f"T{thread} V{value}{'+' * (len(pairs) > 1)}", colour)

    height = math.prod(extents[: _leaves_down(tile)])
    rows = [list(map(cell, owners[row::height])) for row in range(height)]
    return _Grid(f"{layout} in {format_nested(tile)}", rows)


def _colour(hue: float, lightness: float) -> str:
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in colorsys.hls_to_rgb(hue, lightness, 0.75))


def _leaves_down(shape: Nested) -> int:
    """How many leaves run down the page: those of mode 0, unless it is the only mode."""
    return len([*flatten(shape[0])]) if isinstance(shape, tuple) and len(shape) > 1 else 0


def _offset_rows(layout: Any) -> list[list[int]]:
    title, shape, stride = str(layout), layout.shape, layout._plain().stride
    start, swizzle = getattr(layout, "offset", 0), getattr(layout, "swizzle", int)
    if not all(isinstance(size, int) for size in flatten((shape, stride, start))):
        raise ValueError(f"layout={title} is dynamic, and a drawing needs the value of every extent and stride")
    leaves: list[Any] = list(zip(flatten(shape), flatten(stride)))
    cells = math.prod(extent for extent, _ in leaves)
    if cells == 0:
        raise ValueError(f"{title} is empty, so there is nothing to draw")
    if cells > MAX_CELLS:
        raise ValueError(f"{title} is too large to draw: the limit is {MAX_CELLS:,} cells; draw one tile of it")
    split = _leaves_down(shape)
    down, across = _offsets(leaves[:split]), _offsets(leaves[split:])
    return [[swizzle(start + first + step) for step in across] for first in down]


def _offsets(leaves: list[tuple[int, int]]) -> list[int]:
    offsets = [0]
    for extent, stride in leaves:
        if extent > 1:
            offsets = [offset + times * stride for times in range(extent) for offset in offsets]
    return offsets


def terminal_text(
    layout: Any, width: int, element_bits: SupportsIndex | None = None, tile: Nested | None = None
) -> Text:
    """The grid for rich to print. Columns that do not fit in `width` characters follow in further blocks."""
    from rich.text import Text

    grid = _grid(layout, element_bits, tile)
    label, cell = len(str(len(grid.rows) - 1)), grid.characters
    per_block = max(1, (width - label - 1) // (cell + 2))
    text = Text(grid.title)
    for start in range(0, grid.columns, per_block):
        columns = range(start, min(start + per_block, grid.columns))
        text.append("\n\n" if start else "\n")
        text.append(" " * (label + 1) + "".join(f" {column:>{cell}} " for column in columns), "dim")
        for number, row in enumerate(grid.rows):
            text.append(f"\n{number:>{label}}|", "dim")
            for column in columns:
                text.append(f" {row[column].label:>{cell}} ", f"#000000 on {row[column].colour}")
    return text


def picture(layout: Any, tile: Nested | None = None) -> str | None:
    """The SVG for Jupyter, or None if the layout cannot be drawn, which makes Jupyter show its text."""
    try:
        return svg(layout, tile=tile)
    except ValueError:
        return None


def svg(layout: Any, element_bits: SupportsIndex | None = None, tile: Nested | None = None) -> str:
    """The grid as an SVG document."""
    grid = _grid(layout, element_bits, tile)
    title = html.escape(grid.title)
    cell_width = max(_CELL_HEIGHT, (grid.characters + 1) * _CHARACTER_WIDTH)
    label_width = (len(str(len(grid.rows) - 1)) + 1) * _CHARACTER_WIDTH
    left, top = _MARGIN + label_width, 2 * _CELL_HEIGHT
    width = max(left + grid.columns * cell_width, _MARGIN + len(grid.title) * _CHARACTER_WIDTH) + _MARGIN
    height = top + len(grid.rows) * _CELL_HEIGHT + _MARGIN

    def text(content: object, x: int, box_top: int, attributes: str = "") -> str:
        baseline = box_top + _CELL_HEIGHT // 2 + _FONT_SIZE // 3
        return f'<text x="{x}" y="{baseline}"{attributes}>{content}</text>'

    grey = ' fill="#666666"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="monospace" font-size="{_FONT_SIZE}" text-anchor="middle">',
        f"<title>{title}</title>",
        # An opaque page keeps the labels readable under a dark theme.
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
        text(title, _MARGIN, _MARGIN // 2, ' text-anchor="start"'),
    ]
    for column in range(grid.columns):
        elements.append(text(column, left + column * cell_width + cell_width // 2, top - _CELL_HEIGHT, grey))
    for number, row in enumerate(grid.rows):
        y = top + number * _CELL_HEIGHT
        elements.append(text(number, left - label_width // 2, y, grey))
        for column, cell in enumerate(row):
            x = left + column * cell_width
            box = f'x="{x}" y="{y}" width="{cell_width}" height="{_CELL_HEIGHT}"'
            elements.append(f'<rect {box} fill="{cell.colour}" stroke="#ffffff"/>')
            elements.append(text(cell.label, x + cell_width // 2, y))
    return "\n".join([*elements, "</svg>\n"])
