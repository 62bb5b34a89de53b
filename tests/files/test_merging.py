"""A list of sources, and `rules.merge`."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import restride
from restride import rules

from support.checkpoints import assert_same_tensors, llama, load_folder, save_folder


def each_of(rule):
    return [rule(["*.qkv.*", "*.gate_proj.*"], dim=0), rule("*.down_proj.*", dim=-1)]


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("format", [None, "mxfp4", "float8_e4m3fn", "int4", "nvfp4"])
def test_it_undoes_shard_and_changes_the_number_of_ranks(format):
    save_folder("in", llama(128, 384))
    quantize = [rules.quantize(format, block=None if format == "nvfp4" else (1, 32))] if format else []
    restride.convert("in", "whole", rules.fuse(["q_proj", "k_proj", "v_proj"], "qkv"), *quantize)
    two, four, again = (["a0", "a1"], ["b0", "b1", "b2", "b3"], ["c0", "c1", "c2", "c3"])
    restride.convert("whole", two, *each_of(rules.shard))
    restride.convert("whole", four, *each_of(rules.shard))
    restride.convert(four, "merged", *each_of(rules.merge))
    assert_same_tensors(load_folder("merged"), load_folder("whole"))
    restride.convert(two, again, *(rule for pair in zip(each_of(rules.merge), each_of(rules.shard)) for rule in pair))
    assert list(map(files_of, again)) == list(map(files_of, four))


def test_scales_that_span_the_dim_are_kept_once():
    save_folder("in", llama())
    restride.convert("in", "whole", rules.quantize("int8"))
    restride.convert("whole", ["0", "1"], rules.shard("*down_proj*", dim=1))
    restride.convert(["0", "1"], "merged", rules.merge("*down_proj*", dim=1))
    assert_same_tensors(load_folder("merged"), load_folder("whole"))
    restride.convert("in", ["2", "3"], rules.shard("*down_proj*", dim=1), rules.quantize("int8"))
    with pytest.raises(ValueError, match="dequantize first"):
        restride.convert(["2", "3"], "wrong", rules.merge("*down_proj*", dim=1))


def test_a_ratio_uneven_shares_and_any_kind_of_source():
    q, k, uneven = torch.randn(8, 3), torch.randn(4, 3), torch.randn(2, 5)
    same = {"nan": torch.tensor(torch.nan), "empty": torch.ones(0)}
    ranks = [{"qk": torch.cat(pair), "u": u, **same} for *pair, u in zip(q.chunk(2), k.chunk(2), uneven.chunk(2, 1))]
    torch.save(ranks[0] | {"rank": 0}, "0.pt")
    torch.save(ranks[1] | {"rank": 1, "own": torch.ones(1)}, "1.pt")
    steps = rules.merge("qk", dim=0, ratio=(2, 1)), rules.merge("u", dim=1), rules.drop("own")
    with pytest.warns(UserWarning, match="not tensors.*: 2"):
        restride.convert(["0.pt", "1.pt"], "out.safetensors", *steps)
    assert_same_tensors(load_file("out.safetensors"), {"qk": torch.cat([q, k]), "u": uneven, **same})
    with pytest.warns(UserWarning, match="not loaded"):
        assert restride.load(["0.pt", "1.pt"], *steps)["u"].tolist() == uneven.tolist()


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"b": torch.tensor([0.0, -0.0])}, "'b' differs between ranks 0 and 1"),
        ({"b": torch.zeros(3)}, r"\(3,\) on rank 1"),
        ({"b": torch.zeros(2, dtype=torch.int32)}, "int32"),
        ({"c": torch.zeros(2)}, "'c'.* not in 0.safetensors"),
        ({"a": torch.ones(2, 3)}, "differ only in dim 0"),
        ({"a": torch.ones(2, 2).half()}, "one type"),
    ],
)
def test_ranks_that_do_not_fit_are_refused(second, words):
    save_file(first := {"a": torch.ones(2, 2), "b": torch.zeros(2)}, "0.safetensors")
    save_file(first | second, "1.safetensors")
    with pytest.raises(ValueError, match=words):
        restride.convert(["0.safetensors", "1.safetensors"], "out.safetensors", rules.merge("a", dim=0))
    assert len(os.listdir()) == 2


@pytest.mark.parametrize(
    ("sources", "words"),
    [("0", "expected a list"), ([], "empty"), (["0", "./0"], "twice"), (["0", "1"], "merged already")],
)
def test_wrong_lists(sources, words):
    save_folder("0", llama())
    save_folder("1", llama())
    with pytest.raises(ValueError, match=words):
        restride.convert(sources, "out", rules.merge("*", dim=0), rules.merge("*q_proj*", dim=1))
