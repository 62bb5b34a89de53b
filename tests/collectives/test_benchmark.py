"""`restride bench all-reduce` works. What it measures is not judged here."""

import json

import pytest

from restride.cli.bench.collectives import all_reduce, exchange, summarise

from support.processes import run_python


def test_every_rival_is_timed(capsys):
    pytest.importorskip("mpi4py")
    all_reduce(quick=True, as_json=True)
    report = json.loads(capsys.readouterr().out)
    timed = {row["dtype"]: set(row["seconds"]) for row in report["results"]}
    everywhere = {"Group", "empty", "one_shot", "two_shot", "dist", "gloo"}
    assert timed == {"float32": everywhere | {"Open MPI"}, "bfloat16": everywhere}
    assert set(report["summary"]) == {"Open MPI", "Open MPI, with empty", "gloo"}


def test_exchanges_are_timed(capsys):
    pytest.importorskip("mpi4py")
    exchange(quick=True, as_json=True)
    timed = {row["title"]: set(row["seconds"]) for row in json.loads(capsys.readouterr().out)["results"]}
    assert timed == {title: {"Group", "empty", "dist", "gloo", "Open MPI"} for title in ("all-to-all", "round trip")}


def test_gloo_is_compared_with_the_torch_backend_and_open_mpi_with_the_group():
    rows = [
        {"bytes": 1 << 10, "seconds": {"Group": 1, "dist": 2, "Open MPI": 8, "gloo": 100}},
        {"bytes": 1 << 20, "seconds": {"Group": 1, "dist": 2, "Open MPI": 2, "gloo": 4}},
    ]
    assert summarise(rows) == {
        "Open MPI": pytest.approx({"geometric mean": 4, "least": 2, "least up to 16 KB": 8}),
        "gloo": pytest.approx({"geometric mean": 10, "least": 2, "least up to 16 KB": 50}),
    }


def test_the_command_loads_no_rival_until_it_runs():
    source = "import sys, restride.cli.bench.collectives; print({'torch', 'mpi4py', 'llvmlite'} & set(sys.modules))"
    assert run_python(source) == "set()"
