import json

import numpy as np
import pytest
from typer.testing import CliRunner

from restride.cli import app
from restride.cli.bench import command, idioms, programs
from restride.cli.bench.cases import WORKLOADS, random_suite
from restride.cli.bench.copies import bytes_read

from support.cases import outside_cases
from support.configure import configured


def run(*arguments):
    with configured():
        return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize("name", ["", "bench", "convert", "explain", "export", "info", "layout"])
def test_help(name):
    result = run(*name.split(), "--help")
    assert result.exit_code == 0 and "Usage" in result.stdout


@pytest.mark.parametrize("name", ["convert", "explain"])
def test_a_missing_argument_is_named(name):
    result = run(name)
    assert result.exit_code == 2 and "Missing" in result.stderr


def test_info():
    result = run("info")
    assert result.exit_code == 0 and "LLVM" in result.stdout and "threads" in result.stdout


@pytest.mark.parametrize("shape", ["1,4,1,32,1", " (1, 4, 1, 32, 1) ", "1x4x1x32x1"])
def test_explain(shape):
    lines = run("explain", "--shape", shape, "--dtype", "Float32", "--permute", "3,0,1,2,4").stdout.splitlines()
    assert lines[0].endswith("(1,4,1,32,1):(128,32,32,1,1), with stride 1 in dims 3, 4")
    assert lines[1].endswith("(32,1,4,1,1):(1,128,32,32,1), with stride 1 in dims 0, 4")
    assert any(line.startswith("kernel") for line in lines)


@pytest.mark.parametrize("options", [("--shape", "2,a"), ("--shape", "2,-3"), ("--shape", "2,3", "--permute", "0,0")])
def test_a_refusal_is_one_line(options):
    result = run("explain", *options)
    assert result.exit_code == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1


def test_bench_reports_both_modes():
    report = json.loads(run("bench", "--quick", "--json", "--match", "square_in_cache").stdout)
    assert len({result["mode"] for result in report["results"]}) == 2
    for result in report["results"]:
        assert {"memcpy", "restride", "numpy", "torch", "opencv", "ducc0"} <= set(result["cases"][0]["seconds"])
    assert "streamed" in report["results"][0]["summary"]
    assert "geometric mean" in run("bench", "--match", "to_tensor").stdout
    overview = run("bench", "--quick", "--match", "to_tensor").stdout.splitlines()
    assert len(overview) == 8 and "to_tensor" in overview[2] and "all threads" in overview[4]


def test_bench_times_the_idioms(monkeypatch):
    monkeypatch.setattr(idioms, "_BUDGET", 0)
    figures = json.loads(run("bench", "idioms", "--json").stdout)["results"]
    assert len([name for name in figures if "1 thread" in name]) == 3 and min(figures.values()) > 0


def test_bench_times_the_programs(monkeypatch):
    monkeypatch.setattr(programs, "_BUDGET", 0)
    results = json.loads(run("bench", "programs", "--json", "--match", "_uint8").stdout)["results"]
    assert [len(result["cases"]) for result in results] == [2, 2] and "einops" in results[0]["summary"]


def test_bench_draws_a_chart(tmp_path):
    assert run("bench", "--quick", "--match", "hflip", "--plot", str(tmp_path / "chart.svg")).exit_code == 0
    assert "hflip_planar" in (tmp_path / "chart.svg").read_text()


def test_bench_stops_at_a_wrong_result(monkeypatch):
    monkeypatch.setattr(command, "installed_rivals", lambda: {"restride": lambda case, base, *_: base.copy})
    result = run("bench", "--quick", "--match", "square_in_cache")
    assert result.exit_code == 1 and "wrong result" in result.stderr


def test_a_stepped_slice_reads_whole_lines():
    matrix = np.empty((100, 1024))
    assert bytes_read(matrix.T) == matrix.nbytes
    assert bytes_read(matrix[::2, ::2].T) == 50 * 1023 * 8
    assert bytes_read(matrix[:, ::16]) == 100 * 64 * 64


def test_the_suites():
    cases = random_suite(0, 200)
    assert cases == random_suite(0, 200) != random_suite(1, 200)
    assert {len(case.shape) for case in cases} == set(range(2, 9))
    listed = [(row["name"], tuple(row["shape"]), row["dtype"], row.get("cast")) for row in outside_cases("workloads")]
    assert listed == [(case.name, case.shape, case.dtype, case.cast) for case in WORKLOADS]
