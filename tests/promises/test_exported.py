"""Saved `torch.export` programs load in a process that has only imported `restride.torch`."""

import torch
from promises import exported

from support.processes import run_python


def test_programs_saved_by_the_released_version_and_by_this_one(tmp_path):
    exported.save(tmp_path / "today.pt2")
    inputs = exported.inputs(7)
    torch.save((inputs, exported.EveryOperator()(*inputs)), tmp_path / "expected.pt")
    source = """
        import sys, torch, restride.torch

        inputs, expected = torch.load(sys.argv[1])
        for path in sys.argv[2:]:
            program = torch.export.load(path)
            torch.testing.assert_close(program.module()(*inputs), expected, rtol=0, atol=0)
            called = {node.target.name() for node in program.graph.nodes if "restride." in str(node.target)}
            # These came after the release.
            called |= {f"restride::{verb}_{kind}" for verb in ("quantize", "dequantize") for kind in ("ggml", "paired")}
            called.add("restride::gather")
            print(called == {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("restride::")})
    """
    assert run_python(source, tmp_path / "expected.pt", exported.PATH, tmp_path / "today.pt2").split() == ["True"] * 2
