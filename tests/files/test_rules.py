"""`restride.convert` and its rules, against the same steps in torch."""

import math
import random
from pathlib import Path

import einops
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import restride
from restride import rules
from restride.files import checkpoint, lazy, tiles

from support.checkpoints import assert_same_tensors, llama, load_folder, save_folder, tree
from support.processes import run_python
from support.quantization import as_numpy, reference_dequantize, reference_quantize


def random_rearrange(draw, tensor):
    lengths, inputs = {}, []
    for extent in tensor.shape:
        factor = draw.choice([factor for factor in range(1, extent + 1) if extent % factor == 0])
        inputs.append([f"a{len(lengths)}", f"a{len(lengths) + 1}"])
        lengths |= dict(zip(inputs[-1], (factor, extent // factor)))
    names = draw.sample(list(lengths), len(lengths)) if draw.random() < 0.7 else list(lengths)
    cuts = [0, *sorted(draw.choices(range(len(names) + 1), k=draw.randint(1, 2))), len(names)]
    outputs = [names[start:stop] for start, stop in zip(cuts, cuts[1:])]  # noqa: RUF007
    pattern = " -> ".join(" ".join(f"({' '.join(group)})" for group in side) for side in (inputs, outputs))
    return [rules.rearrange(pattern, **lengths)], einops.rearrange(tensor, pattern, **lengths)


def random_cast(draw, tensor):
    dtype = draw.choice([torch.float32, torch.float16])
    return [rules.cast(dtype)], tensor.to(dtype)


def random_swap(draw, tensor):
    dim = draw.choice([dim for dim, extent in enumerate(tensor.shape) if extent > 1])
    cut = draw.randrange(1, tensor.shape[dim])
    steps = (
        rules.split("w", ["a", "b"], dim=dim, ratio=(cut, tensor.shape[dim] - cut)),
        rules.fuse(["b", "a"], "w", dim=dim),
    )
    return steps, tensor.roll(-cut, dim)


def random_round_trip(draw, tensor):
    block = draw.choice([(2, 3), (5, 4), (1, -1), (-1, -1)])
    pair = reference_quantize(as_numpy(tensor), "int8", block)
    steps = rules.quantize("int8", block=block, match="w"), rules.dequantize("float32")
    return steps, torch.from_numpy(reference_dequantize(*pair, "int8", block, "float32"))


def test_random_chains_in_small_tiles(monkeypatch):
    draw = random.Random(0)
    for _ in range(80):
        monkeypatch.setattr(tiles, "TILE_BYTES", draw.choice([200, 1000, 1 << 20]))
        monkeypatch.setattr(lazy, "SHORT_GAP_BYTES", draw.choice([0, 1000]))
        shape = draw.choices([2, 3, 4, 6, 10], k=draw.randint(2, 3))
        tensor, steps = torch.arange(math.prod(shape)).view(shape).float(), []
        save_file({"w": tensor}, "in.safetensors")
        for step in draw.choices([random_rearrange, random_cast, random_swap, random_round_trip], [3, 1, 2, 1], k=4):
            more, tensor = step(draw, tensor)
            steps += more
        restride.convert("in.safetensors", "out.safetensors", *steps)
        assert_same_tensors(load_file("out.safetensors"), {"w": tensor})


def test_fusing_across_shards_and_splitting_again():
    tensors = llama() | {f"model.layers.0.self_attn.{p}_proj.bias": torch.rand(8 if p == "q" else 4) for p in "qkv"}
    save_folder("in", tensors)
    parts = ["q_proj", "k_proj", "v_proj"]
    restride.convert(Path("in"), Path("fused"), rules.fuse(parts, "qkv_proj"))
    expected = {name: tensor for name, tensor in tensors.items() if name.split(".")[-2] not in parts}
    for name in (name for name in tensors if "q_proj" in name):
        expected[name.replace("q_", "qkv_")] = torch.cat([tensors[name.replace("q_proj", part)] for part in parts])
    assert_same_tensors(load_folder("fused"), expected)
    restride.convert("fused", "back", rules.split("qkv_proj", parts, ratio=(32, 16, 16)))
    assert_same_tensors(load_folder("back"), tensors)


def test_each_rank_gets_its_share_of_each_part():
    save_folder("in", tensors := llama())
    steps = rules.shard(["*gate_proj*", "*embed*"], dim=0), rules.shard("*down_proj*", dim=1, ratio=(3, 1))
    restride.convert("in", ["0", "1"], *steps)
    for rank in (0, 1):
        expected = dict(tensors)
        for name, tensor in tensors.items():
            if "gate_proj" in name or "embed" in name:
                expected[name] = tensor.chunk(2)[rank]
            elif "down_proj" in name:
                expected[name] = torch.cat([part.chunk(2, 1)[rank] for part in tensor.split([120, 40], 1)], 1)
        assert_same_tensors(load_folder(str(rank)), expected)


def test_names_change_only_between_dots():
    tensors = {
        "net.attn.w": torch.ones(()),
        "net.c_attn.w": torch.ones(0, 2),
        "attn": torch.ones(3),
        "x": torch.ones(4),
    }
    save_folder("in", tensors, 4)
    steps = rules.rename("attn", "self.attn"), rules.rename("net.", ""), rules.drop("x"), rules.rename(str.upper)
    restride.convert("in", "in", *steps, rules.cast("float32"))
    assert_same_tensors(load_folder("in"), dict(zip(["SELF.ATTN.W", "C_ATTN.W", "SELF.ATTN"], tensors.values())))


def test_several_rules_on_a_npy_file_and_a_note_as_a_warning():
    np.save("in.npy", array := np.arange(24).reshape(4, 6).astype(">i2", order="F"))
    restride.convert("in.npy", "out.npy", rules.rearrange("a b -> (a b)"), rules.rearrange("(a b) -> b a", a=3))
    assert np.load("out.npy").tolist() == array.reshape(3, 8).T.tolist()
    save_file({"ids": torch.arange(3)}, "in.safetensors")
    with pytest.warns(UserWarning, match="left integer"):
        restride.convert("in.safetensors", "out.safetensors", rules.cast("float16"))


@pytest.mark.parametrize(
    ("destination", "make", "cause"),
    [
        ("out", lambda: rules.rename("q_proj", "k_proj"), "would be lost"),
        ("out", lambda: rules.rename("model.embed_tokens.weight", "__metadata__"), "would be lost"),
        ("out", lambda: rules.rename("q_pro", "k"), "changes no name.*q_proj"),
        ("out", lambda: rules.rename(lambda name: None), "expected a string"),
        ("out", lambda: rules.rename("q_proj"), "two strings"),
        ("out", lambda: rules.split("q_proj", ["a", "b", "c"]), "64 does not divide into 3 equal"),
        ("out", lambda: rules.split("q_proj", ["a", "b"], ratio=(1, 2, 3)), "a number for each"),
        ("out", lambda: rules.split("q_proj", ["a", "b"], ratio=(0, 1)), "positive"),
        ("out", lambda: rules.split("q_proj", ["a", "b"], dim=2), "out of range"),
        ("out", lambda: rules.split("qkv", ["a", "b"]), "no name has"),
        ("out", lambda: rules.fuse(["q_proj", "gate_proj"], "x"), "to fuse it with"),
        ("out", lambda: rules.fuse(["q_proj", "k_proj"], "x", dim=1), "differ only in dim 1"),
        ("out", lambda: rules.drop("*"), "no tensors"),
        ("out", lambda: rules.drop([]), "one or more"),
        ("out", lambda: rules.dequantize("int8"), "expected float16"),
        ("out", lambda: [rules.drop("*")], "not a rule"),
        ("out", lambda: rules.shard("*", dim=0), "one for each rank"),
        (["a", "b", "c"], lambda: rules.shard("*q_proj*", dim=0), "3 equal parts"),
        (["a", "./a"], lambda: rules.shard("*", dim=0), "twice"),
        ([], lambda: rules.shard("*", dim=0), "empty"),
    ],
)
def test_refusals_come_before_any_writing(destination, make, cause):
    save_folder("in", llama())
    before = tree()
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        restride.convert("in", destination, make())
    assert tree() == before


def test_the_files_are_imported_only_when_asked_for():
    source = """
        import sys, restride
        print("restride.files" in sys.modules, restride.rules.cast.__name__, restride.convert.__name__)
    """
    assert run_python(source) == "False cast convert"


def test_a_list_of_whole_names_is_looked_up_and_not_searched_for(monkeypatch):
    save_folder("in", tensors := llama())
    monkeypatch.delattr(checkpoint, "fnmatch")
    restride.convert("in", "out", rules.drop([f" {name}" for name in list(tensors)[1:]]))
    assert list(load_folder("out")) == list(tensors)[:1]
