import io
from xml.etree import ElementTree

import pytest
import typer
from rich.console import Console
from typer.testing import CliRunner

from restride.cli.describe import layout as command
from restride.layout import Layout, draw, make_layout_tv
from restride.layout.drawing import MAX_CELLS, terminal_text
from restride.layout.marks import Marked


def run(*arguments, columns=80):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": str(columns)})


def printed_rows(output):
    return [[int(word) for word in line.split("|")[1].split()] for line in output.splitlines() if "|" in line]


def svg_cells(document, read=int):
    """The offset and the colour of each cell, in reading order."""
    elements = list(ElementTree.fromstring(document))
    boxes = [(box, elements[number + 1]) for number, box in enumerate(elements) if box.get("stroke")]
    boxes.sort(key=lambda pair: (int(pair[0].get("y")), int(pair[0].get("x"))))
    return [(read(label.text or ""), box.get("fill")) for box, label in boxes]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("(2,3):(3,1)", [[0, 1, 2], [3, 4, 5]]),
        ("3:-2", [[0, -2, -4]]),
        ("():()", [[0]]),
        ("((2,2),2):((1,4),2)", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("(2,2,2):(4,2,1)", [[0, 2, 1, 3], [4, 6, 5, 7]]),
    ],
)
def test_the_terminal_and_the_file_show_the_offsets(text, rows, tmp_path):
    assert printed_rows(run(text).stdout) == rows
    path = tmp_path / "layout.svg"
    assert run(text, "--svg", path).exit_code == 0
    assert [offset for offset, _ in svg_cells(path.read_text())] == [offset for row in rows for offset in row]
    assert path.read_text() == Layout.parse(text)._repr_svg_()


def test_a_narrow_terminal_loses_no_column():
    output = run("(2,40):(40,1)", columns=30).stdout
    assert max(map(len, output.splitlines())) <= 30
    assert sorted(offset for row in printed_rows(output) for offset in row) == list(range(80))


def test_colour_follows_the_offset():
    layout = Layout((2, 4), (0, 1))
    cells = svg_cells(layout._repr_svg_())
    assert cells[:4] == cells[4:] and len({colour for _, colour in cells}) == 4
    console = Console(file=io.StringIO(), force_terminal=True, color_system="truecolor", no_color=False)
    console.print(terminal_text(layout, 80))
    assert console.file.getvalue().count("48;2;") == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [("(4,8):(8;1)", "position 8"), (f"{MAX_CELLS + 1}:1", "limit"), (f"{10**30}:1", "limit"), ("0:1", "empty")],
)
def test_a_refusal_is_one_line_and_keeps_the_file(text, message, tmp_path):
    path = tmp_path / "layout.svg"
    path.write_text("earlier")
    for result in run(text), run(text, "--svg", path):
        assert result.exit_code == 1 and message in result.output and result.output.count("\n") == 1
    assert path.read_text() == "earlier"


def test_a_missing_folder(tmp_path):
    result = run("4:1", "--svg", tmp_path / "missing" / "layout.svg")
    assert result.exit_code == 1 and "missing" in result.output


def test_jupyter_falls_back_to_text():
    assert Layout((10**6, 10**6))._repr_svg_() is None
    assert Marked.static((4,), (1,)).mark_layout_dynamic().layout._repr_svg_() is None


def test_a_swizzle_spreads_a_column_over_the_banks(tmp_path):
    plain, swizzled = Layout((8, 64), (64, 1)), Layout.parse("Sw<3,3,3> o (8,64):(64,1)")
    for layout, banks_in_a_column in (plain, 1), (swizzled, 8):
        cells = svg_cells(draw(layout, banks=16))
        assert [offset for offset, _ in cells] == [layout(row, column) for row in range(8) for column in range(64)]
        assert len({colour for _, colour in cells[::64]}) == banks_in_a_column
        assert len({(offset // 2 % 32, colour) for offset, colour in cells}) == len({c for _, c in cells}) == 32
    assert run(swizzled, "--banks", 16, "--svg", tmp_path / "banks.svg").exit_code == 0
    assert (tmp_path / "banks.svg").read_text() == draw(swizzled, banks=16) != swizzled._repr_svg_() == draw(swizzled)
    assert printed_rows(run("Sw<1,0,1> o (2,2):(2,1)", "--banks", 32).stdout) == [[0, 1], [3, 2]]
    assert "bits in an element" in run("4:1", "--banks", 0).output


def test_each_thread_has_a_colour_of_its_own(tmp_path):
    pair = tile, layout = make_layout_tv(Layout((32, 32), (32, 1)), Layout((1, 2)))
    cells = svg_cells(draw(layout, tile=tile), str)
    assert [label for label, _ in cells] == [f"T{thread} V{value}" for thread in range(1024) for value in range(2)]
    colours = [colour for _, colour in cells]
    assert colours[::2] == colours[1::2] and len(set(colours)) == 1024
    assert run(layout, "--tile", "32,64", "--svg", tmp_path / "threads.svg").exit_code == 0
    assert (tmp_path / "threads.svg").read_text() == pair._repr_svg_() == draw(pair) == draw(layout, tile=tile)


def test_places_that_no_thread_has_or_that_several_share():
    cells = svg_cells(draw(Layout((2, 2), (0, 2)), tile=(2, 2)), str)
    assert [label for label, _ in cells] == ["T0 V0+", "T0 V1+", "", ""]
    assert "T1 V1" in run("(2,2):(2,1)", "--tile", "2,2").stdout
    for arguments, message in [
        (("(2,2):(1,4)", "--tile", "2,2"), "reaches index 4"),
        (("4:1", "--tile", "2,2"), "threads and for values"),
        (("(2,2):(1,2)", "--tile", "1000,1000"), "at most"),
        (("(2,2):(1,2)", "--tile", "2,2", "--banks", 16), "only one"),
    ]:
        assert message in run(*arguments).output
