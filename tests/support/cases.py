"""The outside cases, which a checkout may lack."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def outside_cases(name):
    path = ROOT.parent / "shared" / "cases" / f"{name}.jsonl"
    if not path.exists():
        pytest.skip(f"../shared/cases/{name}.jsonl is absent")
    return [json.loads(line) for line in path.read_text().splitlines()]
