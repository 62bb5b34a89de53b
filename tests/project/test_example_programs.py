import subprocess
import sys

import pytest

from support.cases import ROOT

# tests/collectives runs the one that starts processes.
PROGRAMS = sorted(path for path in ROOT.glob("examples/*.py") if path.stem != "tensor_parallel")


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_it_agrees_with_its_reference(path):
    result = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "matches" in result.stdout, result.stderr
