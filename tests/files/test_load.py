"""`restride.load`, against torch and against `convert`."""

import gc
import os
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import restride
from restride import rules
from restride.files import filling, lazy

from support.checkpoints import assert_same_tensors, llama, load_folder, save_folder
from support.gpu.arrays import fake_cupy
from support.gpu.driver import installed
from support.guarded import assert_same_bits


@pytest.fixture(params=["small tiles", "usual tiles"])
def any_tiles(request, monkeypatch):
    if request.param == "small tiles":
        monkeypatch.setattr(filling, "COMPUTED_TILE_BYTES", 3000)
        monkeypatch.setattr(filling, "MAPPED_TILE_BYTES", 5000)
        monkeypatch.setattr(filling, "LEAST_RUN_BYTES", 16)
        monkeypatch.setattr(filling, "LEAST_THREADED_BYTES", 0)
        monkeypatch.setattr(lazy, "LEAST_MAPPED_BYTES", 1)


def with_gaps(tensor):
    """Zeros like it, whose dims lie in reverse order, and the memory around and between them."""
    memory = torch.zeros([2 * extent + 1 for extent in reversed(tensor.shape)], dtype=tensor.dtype)
    return memory[(slice(1, None, 2),) * tensor.ndim].permute(tuple(range(tensor.ndim))[::-1]), memory


RULES = {
    "none": [],
    "transpose": [rules.rearrange("o i -> i o", match="*_proj.weight"), rules.cast("float16")],
    "interleave": [rules.rearrange("(h two) i -> two (i h)", match="*q_proj.weight", two=2)],
    "fuse and shard": [rules.fuse(["q_proj", "k_proj", "v_proj"], "qkv"), rules.shard("*.qkv.*", dim=0)],
    "columns": [rules.shard("*down_proj.weight", dim=1), rules.rename("model", ""), rules.drop("*norm*")],
    "quantize": [rules.quantize("int8", block=(-1, -1))],
    "dequantize": [rules.quantize("mxfp4"), rules.dequantize(), rules.rearrange("o i -> i o", match="*_proj.weight")],
}


@pytest.mark.filterwarnings("ignore:The cast left")
@pytest.mark.parametrize("steps", RULES.values(), ids=list(RULES))
def test_it_gives_what_convert_writes(steps, any_tiles):
    save_folder("in", llama() | {"scalar": torch.tensor(3), "empty": torch.ones(0, 2)})
    restride.convert("in", ["0", "1"], *steps, progress=False)
    expected = load_folder("1")
    arrays = restride.load("in", *steps, rank=1, world_size=2)
    assert {name: (str(array.dtype), array.shape, array.tobytes()) for name, array in arrays.items()} == {
        name: (str(t.dtype)[6:], t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for name, t in expected.items()
    }
    spaced = {name: with_gaps(tensor) for name, tensor in expected.items()}
    into = {name: view for name, (view, _) in spaced.items()}
    assert restride.load("in", *steps, into=into, rank=1, world_size=2) is into
    assert_same_tensors(into, expected)
    assert all(view.count_nonzero() == memory.count_nonzero() for view, memory in spaced.values())


def test_transposed_float8_experts(any_tiles):
    codes, scales = torch.randn(3, 256, 200).to(torch.float8_e4m3fn), torch.rand(3, 2, 2)
    described = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_folder("in", {"w": codes, "w_scale_inv": scales}, quantization_config=described)
    into = {"w": torch.zeros(3, 200, 256, dtype=torch.bfloat16)}
    with pytest.raises(ValueError, match=r"rules\.dequantize"):
        restride.load("in", into=into)
    restride.load("in", rules.dequantize(), rules.rearrange("e o i -> e i o"), into=into)
    expanded = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[..., :200]
    assert torch.equal(into["w"], (codes.float() * expanded).bfloat16().mT)


def test_a_cast_rounds_but_loses_nothing(any_tiles):
    values = torch.randn(70, 90)
    save_file({"x": values}, "in.safetensors")
    for dtype in (torch.bfloat16, torch.float64):
        assert torch.equal(restride.load("in.safetensors", into={"x": values.to(dtype) * 0})["x"], values.to(dtype))
    assert (restride.load("in.safetensors", into={"x": np.zeros((70, 90), ">f4")[::-1]})["x"] == values.numpy()).all()
    save_file({"x": values * 1e6}, "in.safetensors")
    with pytest.raises(ValueError, match="tensor 'x' has the value"):
        restride.load("in.safetensors", into={"x": values.half()})


def test_a_matrix_that_would_become_zeros_is_refused():
    save_file({"x": torch.full((3, 3), 1e-30)}, "in.safetensors")
    with pytest.raises(ValueError, match="would make zeros"):
        restride.load("in.safetensors", into={"x": torch.ones(3, 3).half()})


def test_a_npy_file_is_named_for_its_stem():
    np.save("volume.npy", volume := np.asfortranarray(np.arange(24, dtype=">u2").reshape(2, 3, 4)))
    assert_same_bits(
        restride.load("volume.npy", rules.rearrange("z y x -> x z y"))["volume"], volume.transpose(2, 0, 1)
    )


def test_every_mismatch_is_in_one_error_and_nothing_is_written():
    save_file({name: torch.ones(2, 3) for name in ("fits", "extra", "turned")}, "in.safetensors")
    into = {"fits": torch.zeros(2, 3), "turned": np.zeros((3, 2)), "missing": torch.zeros(1), "_extra_state": None}
    with pytest.raises(ValueError, match=r"source: 'missing'.*into: 'extra'.*'turned' is \(2, 3\).*\(3, 2\)"):
        restride.load("in.safetensors", into=into)
    assert not into["fits"].any()


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (torch.zeros(3, device="meta"), "to_empty"),
        (torch.zeros(1).expand(3), "share memory"),
        (np.frombuffer(bytes(12), "f4"), "read-only"),
        ([0, 0, 0], "list"),
        (np.zeros(3, "U1"), "tensor 'b'"),
    ],
    ids=["meta", "expanded", "read-only", "list", "text"],
)
def test_what_cannot_be_filled_is_refused_first(target, words):
    save_file({"a": torch.ones(3), "b": torch.ones(3)}, "in.safetensors")
    with pytest.raises((ValueError, TypeError), match=words):
        restride.load("in.safetensors", into={"a": (first := np.zeros(3)), "b": target})
    assert not first.any()


@pytest.mark.parametrize("options", [{"rank": 2, "world_size": 2}, {"rank": -1}, {"world_size": 0}, {"into": []}])
def test_wrong_arguments(options):
    with pytest.raises((ValueError, TypeError), match="expected"):
        restride.load("in.safetensors", **options)


def tied_model():
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(5, 4), "lm_head": torch.nn.Linear(4, 5, False)})
    model.lm_head.weight = model.embed_tokens.weight
    return model


def test_tied_weights_count_as_present():
    values = torch.randn(5, 4)
    torch.save({"embed_tokens.weight": values, "lm_head.weight": values}, "shared.pt")
    save_file({"embed_tokens.weight": values, "lm_head.weight": values.clone()}, "both.safetensors")
    save_file({"lm_head.weight": values}, "head.safetensors")
    for source in ("shared.pt", "both.safetensors", "head.safetensors"):
        restride.load(source, into=(model := tied_model()).state_dict())
        assert torch.equal(model.embed_tokens.weight, values)
    loss = ((model := tied_model()).lm_head.weight ** 2).sum()
    restride.load("shared.pt", into=dict(model.named_parameters()))
    assert torch.equal(model.lm_head.weight, values)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    save_folder("in", {"embed_tokens.weight": values}, tie_word_embeddings=True)
    untied = restride.load("in", into={name: torch.zeros(5, 4) for name in model.state_dict()})
    assert torch.equal(untied["lm_head.weight"], values)
    save_file({"embed_tokens.weight": values, "lm_head.weight": -values}, "differing.safetensors")
    with pytest.raises(ValueError, match="differ in the source"):
        restride.load("differing.safetensors", into=model.state_dict())
    assert torch.equal(model.lm_head.weight, values)


def test_one_part_of_a_split_does_not_stand_for_the_other():
    torch.save({"ab": torch.ones(4)}, "in.pt")
    with pytest.raises(ValueError, match="missing from into: 'b'"):
        restride.load("in.pt", rules.split("ab", ["a", "b"]), into={"a": np.zeros(2)})


def test_arrays_on_a_device(any_tiles, monkeypatch):
    values, step = torch.randn(50, 70), rules.rearrange("a b -> b a")
    save_file({"x": values}, "in.safetensors")
    with installed() as driver, fake_cupy(driver) as cupy:
        into = restride.load("in.safetensors", step, into={"x": cupy.ndarray(np.zeros((50, 70)).T)})
        assert (into["x"].get() == values.T.numpy()).all()
    into = {"x": with_gaps(values.T.bfloat16())[0]}
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(restride.load("in.safetensors", step, into=into)["x"], values.T.bfloat16())


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of bytes read")
@pytest.mark.parametrize("dim", [0, 1])
def test_only_the_share_is_read_and_no_tensor_is_copied(dim):
    save_file({"x": (values := torch.randn(2048, 2048))}, "in.safetensors")
    into, steps = (
        {"x": torch.zeros_like(share := values.chunk(4, dim)[3].T)},
        [rules.shard("x", dim=dim), rules.rearrange("a b -> b a")],
    )

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    restride.load("in.safetensors", *steps, into=into, rank=0, world_size=4)
    before = bytes_read()
    tracemalloc.start()
    restride.load("in.safetensors", *steps, into=into, rank=3, world_size=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bytes_read() - before < 1.1 * share.nbytes and peak < share.nbytes / 2 and torch.equal(into["x"], share)


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_a_file_that_is_truncated_meanwhile_is_an_error(monkeypatch):
    save_file({name: torch.ones(2048, 1024) for name in "abcdefgh"}, "in.safetensors")
    truncating = threading.Thread(target=os.truncate, args=("in.safetensors", 0))

    def copy_late(arrays, sources):
        if not truncating.ident:
            truncating.start()
            truncating.join(0.05)
        restride.copyto_many(arrays, sources)

    monkeypatch.setattr(filling, "copyto_many", copy_late)
    monkeypatch.setattr(filling, "MAX_THREADS", 1)
    with pytest.raises(ValueError, match=r"was changed|truncated"):
        restride.load("in.safetensors")
    truncating.join()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float32], ids=str)
@pytest.mark.parametrize(("place", "sign"), [(0, 1), (40_001, -1), (-1, -1), (-1, 1)])
def test_one_lost_value_in_a_large_tensor_is_found(dtype, place, sign):
    values, into = torch.randn(70_003, dtype=torch.float64), {"x": torch.zeros(70_003, dtype=dtype)}
    save_file({"x": values}, "in.safetensors")
    restride.load("in.safetensors", into=into)
    values[place] = sign * 1e300
    save_file({"x": values}, "in.safetensors")
    with pytest.raises(ValueError, match="has the value"):
        restride.load("in.safetensors", into=into)


@pytest.mark.parametrize("collects", [False, True])
def test_the_garbage_collector_is_left_as_it_was(collects, request):
    request.addfinalizer(gc.enable)
    gc.enable() if collects else gc.disable()
    save_file({"a": torch.ones(2)}, "in.safetensors")
    assert restride.load("in.safetensors")["a"].tolist() == [1, 1] and gc.isenabled() == collects
    with pytest.raises(ValueError, match="does not fit"):
        restride.load("in.safetensors", into={})
    assert gc.isenabled() == collects
