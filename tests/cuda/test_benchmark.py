import importlib.util
import itertools
import json

import pytest
import torch
from typer.testing import CliRunner

from restride.cli import app
from restride.cli.bench import cuda

COMMAND = ["bench", "--device", "cuda", "--json", "--match", "square_in_cache"]


def rivals_in(result):
    assert result.exit_code == 0, result.output
    (case,) = json.loads(result.stdout)["results"][0]["cases"]
    return list(case["seconds"])


@pytest.mark.hardware
def test_on_a_gpu():
    assert rivals_in(CliRunner().invoke(app, COMMAND))[:4] == ["copy", "restride", "torch", "torch.compile"]


@pytest.mark.parametrize(
    ("case", "rivals"),
    [
        *(
            (case, ["torch", "torch.compile"])
            for case in ("square_in_cache", "scatter_slots", "to mxfp8", "from mxfp8")
        ),
        ("offload_blocks", ["torch"]),
        ("to nvfp4", []),
        ("from nvfp4", []),
    ],
)
def test_with_host_tensors_and_a_made_up_clock(monkeypatch, case, rivals):
    ticks = itertools.count(1)
    for name, value in {
        "DEVICE": "cpu",
        "_FILLER_BYTES": 1,
        "_time": lambda call, _: (call(), next(ticks))[1],
    }.items():
        monkeypatch.setattr(cuda, name, value)
    monkeypatch.setattr(cuda, "_WEIGHT_SHAPE", (128, 256))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert rivals_in(CliRunner().invoke(app, [*COMMAND[:-1], case])) == ["copy", "restride", *rivals]


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, COMMAND)
    assert result.exit_code != 0 and "needs an NVIDIA GPU" in result.output
