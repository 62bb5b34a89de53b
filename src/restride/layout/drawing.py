"""A layout as a grid of offsets: mode 0 runs down, and the other modes across."""

from __future__ import annotations

import colorsys
import html
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex

from restride.layout.notation import flatten, integer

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


@dataclass(frozen=True)
class _Grid:
    title: str
    rows: list[list[int]]
    lowest: int
    highest: int
    # The width of an element, if cells are coloured by bank.
    element_bits: int | None

    @property
    def columns(self) -> int:
        return len(self.rows[0])

    @property
    def characters(self) -> int:
        """The length of the longest offset or column number."""
        return max(len(str(number)) for number in (self.lowest, self.highest, self.columns - 1))

    def colour(self, offset: int) -> str:
        """By the bank of the element's first bit, or else from blue at the lowest offset to red at the highest."""
        if self.element_bits:
            # One hue for each 16 bytes, which is what a thread loads at most, and one shade for each bank in them.
            hue, shade = divmod(offset * self.element_bits // _BANK_BITS % _BANKS, 4)
            channels = colorsys.hls_to_rgb(hue / (_BANKS // 4), 0.66 + 0.07 * shade, 0.75)
        else:
            fraction = (offset - self.lowest) / max(1, self.highest - self.lowest)
            channels = colorsys.hls_to_rgb(0.62 * (1 - fraction), 0.78, 0.75)
        return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _grid(layout: Any, element_bits: SupportsIndex | None) -> _Grid:
    """`layout` is a `Layout` or a `SwizzledLayout`, which import this module to draw themselves."""
    element_bits = None if element_bits is None else integer(element_bits, "banks")
    if element_bits is not None and element_bits < 1:
        raise ValueError(f"banks={element_bits} is not the number of bits in an element, such as 16 for float16")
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
    split = len([*flatten(shape[0])]) if isinstance(shape, tuple) and len(shape) > 1 else 0
    down, across = _offsets(leaves[:split]), _offsets(leaves[split:])
    rows = [[swizzle(start + first + step) for step in across] for first in down]
    return _Grid(title, rows, min(map(min, rows)), max(map(max, rows)), element_bits)


def _offsets(leaves: list[tuple[int, int]]) -> list[int]:
    offsets = [0]
    for extent, stride in leaves:
        if extent > 1:
            offsets = [offset + times * stride for times in range(extent) for offset in offsets]
    return offsets


def terminal_text(layout: Any, width: int, element_bits: SupportsIndex | None = None) -> Text:
    """The grid for rich to print. Columns that do not fit in `width` characters follow in further blocks."""
    from rich.text import Text

    grid = _grid(layout, element_bits)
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
                text.append(f" {row[column]:>{cell}} ", f"#000000 on {grid.colour(row[column])}")
    return text


def picture(layout: Any) -> str | None:
    """The SVG for Jupyter, or None if the layout cannot be drawn, which makes Jupyter show its text."""
    try:
        return svg(layout)
    except ValueError:
        return None


def svg(layout: Any, element_bits: SupportsIndex | None = None) -> str:
    """The grid as an SVG document."""
    grid = _grid(layout, element_bits)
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
        for column, offset in enumerate(row):
            x = left + column * cell_width
            box = f'x="{x}" y="{y}" width="{cell_width}" height="{_CELL_HEIGHT}"'
            elements.append(f'<rect {box} fill="{grid.colour(offset)}" stroke="#ffffff"/>')
            elements.append(text(offset, x + cell_width // 2, y))
    return "\n".join([*elements, "</svg>\n"])
