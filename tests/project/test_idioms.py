"""Each row of docs/idioms.md gives one result, whichever library runs it."""

import re

import einops
import numpy as np
import pytest
import torch

import restride

from support.cases import ROOT

ROWS = [line.split("|")[1:-1] for line in (ROOT / "docs/idioms.md").read_text().splitlines() if line.startswith("| `")]


def result_of(cell, convert, names):
    x = np.arange(4 * 6 * 3, dtype=np.float32).reshape(4, 6, 3)
    arrays = {"x": x, "y": np.zeros_like(x), "i": np.array([2, 0, 3, 1])}
    arrays |= {"ids": np.array([[3, 0], [1, 1]]), "j": x.astype(np.int64) * 5 % 6, "m": np.arange(4) != 1}
    scope = {
        "s": 0.5,
        "b": 2,
        "xs": [convert(x), convert(x + 1)],
        **{k: convert(v) for k, v in arrays.items()},
        **names,
    }
    code = re.search("`(.*?)`", cell)[1]
    if re.search(r"\by\b", code):
        exec(code, scope)
        return np.asarray(scope["y"])
    return np.asarray(eval(code, scope))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_the_libraries_agree(row):
    expected = result_of(row[0], np.copy, {"np": np})
    results = [result_of(row[1], torch.tensor, {"torch": torch, "F": torch.nn.functional})]
    results += [result_of(row[2], np.copy, vars(einops))] if row[2].strip() else []
    results += [result_of(row[3], convert, vars(restride)) for convert in (np.copy, torch.tensor)]
    for result in results:
        np.testing.assert_array_equal(result, expected, strict=True)
