"""GGUF files as sources and destinations, compared with llama-quantize."""

import os
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import restride
from restride import rules
from restride.cli import app
from restride.files import tiles

from support.gguf_models import MIXES, run, save_gguf, shapes_of, types_in

_SPECIAL_NAMES = {
    **dict.fromkeys(["position_embd.weight", "token_types.weight", "per_layer_token_embd.weight"], (3, 256)),
    **dict.fromkeys(["blk.0.ssm_conv1d.weight", "blk.0.time_mix_w1.weight", "blk.0.altup_proj.weight"], (3, 256)),
    **dict.fromkeys(["blk.0.attn_q_norm.weight", "blk.0.ffn_down.bias", "v.patch_embd.weight", "cls.weight"], (3, 256)),
    **dict.fromkeys(["blk.1.attn_kv_b.weight", "blk.1.cross_attn_v.weight", "enc.blk.0.ffn_down.weight"], (3, 256)),
    "blk.0.one_row.weight": (1, 256),
    "blk.0.one_matrix.weight": (1, 2, 256),
    "blk.0.rows_of_one.weight": (2, 1, 256),
    "blk.0.indices": np.arange(7, dtype=np.int32),
}
# The arguments of save_gguf.
MODELS = {
    "dense": (shapes_of(17), {}),
    "tied with grouped queries": (shapes_of(9, is_tied=True), {"kv_heads": 2, "dtype": ml_dtypes.bfloat16}),
    "odd widths": (shapes_of(8, width=96, inner=40), {"dtype": np.float32}),
    "eight experts": (shapes_of(8, inner=288, experts=8), {"kv_heads": 4}),
    "four experts": (shapes_of(10, experts=4), {"architecture": "qwen3moe", "kv_heads": [1] + [8] * 9}),
    "70B": (shapes_of(80, attention="v"), {"kv_heads": 1}),
    "falcon": (shapes_of(33, attention=("qkv", "output")), {"architecture": "falcon"}),
    "special names": (shapes_of(3, is_tied=True) | _SPECIAL_NAMES, {"architecture": "qwen2"}),
}
# The mixes that have a rule for what is special in each of the other models. The long run tries more.
TELLING_MIXES = {
    "tied with grouped queries": ["q2_k", "q4_k_m", "q4_0"],
    "odd widths": ["q2_k", "q3_k_m", "q5_k_m"],
    "eight experts": ["q2_k", "q3_k_l", "q4_k_m", "q4_0"],
    "four experts": ["q2_k", "q4_k_m"],
    "70B": ["q3_k_s", "q4_k_m"],
    "falcon": ["q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m"],
    "special names": ["q4_k_m"],
}


def convert(*arguments):
    with warnings.catch_warnings(action="ignore"):
        restride.convert(*arguments, progress=False)


def command(*arguments):
    return CliRunner().invoke(app, list(arguments))


def refusal(*arguments):
    """The one line of a conversion that fails, and leaves nothing."""
    before, result = sorted(os.listdir()), command("convert", *arguments)
    assert (result.exit_code, result.output.count("\n"), sorted(os.listdir())) == (1, 1, before), result.output
    return result.output


def require_same(ours, theirs):
    if Path(ours).read_bytes() != Path(theirs).read_bytes():
        assert types_in(ours) == types_in(theirs)
        pytest.fail("the types are the same, and the bytes are not")


@pytest.mark.parametrize("model", MODELS)
def test_whole_files_are_those_of_llama_quantize(model):
    shapes, options = MODELS[model]
    save_gguf("in.gguf", shapes, **options)
    # The mixes with blocks of 32 treat all layers alike, and llama-quantize has no fallback from them.
    mixes = [mix for mix in MIXES if "_k" in mix or model not in ("odd widths", "70B", "falcon", "four experts")]
    for mix in mixes if os.environ.get("RESTRIDE_TEST_EXAMPLES") else TELLING_MIXES.get(model, mixes):
        run("llama-quantize", "in.gguf", "theirs.gguf", mix, 1)
        convert("in.gguf", "ours.gguf", rules.quantize(mix))
        require_same("ours.gguf", "theirs.gguf")


def test_tiles_may_end_inside_blocks(monkeypatch):
    save_gguf("in.gguf", {"blk.0.ffn_up.weight": (2, 3, 1024)})
    convert("in.gguf", "whole.gguf", rules.quantize("q4_k_m"))
    convert("whole.gguf", "whole16.gguf", rules.dequantize())
    monkeypatch.setattr(tiles, "LONG_RUN_BYTES", 200)
    convert("in.gguf", "tiled.gguf", rules.quantize("q4_k_m"))
    convert("whole.gguf", "tiled16.gguf", rules.dequantize())
    require_same("tiled.gguf", "whole.gguf")
    require_same("tiled16.gguf", "whole16.gguf")


def test_fallbacks_are_reported():
    save_gguf("in.gguf", shapes_of(1, inner=96))
    result = command("convert", "in.gguf", "out.gguf", "--quantize", " Q4_K_M")
    assert "fell back from q6_k to q8_0: 1, such as 'blk.0.ffn_down.weight', whose rows of 96" in result.output
    save_gguf("in.gguf", shapes_of(1, inner=40))
    with pytest.warns(UserWarning, match="fell back from q8_0 to f16: 1"):
        restride.convert("in.gguf", "out.gguf", rules.quantize("q8_0"))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        (["--dequantize"], "f16"),
        (["--dequantize", "--cast", "bf16"], "bf16"),
        (["--dequantize", "--quantize", "q4_k_s"], "q4_k_s"),
    ],
)
def test_dequantizing_is_that_of_llama_quantize(options, theirs):
    save_gguf("in.gguf", shapes_of(8, inner=96))
    run("llama-quantize", "in.gguf", "q.gguf", "q3_k_m", 1)
    run("llama-quantize", "--allow-requantize", "q.gguf", "theirs.gguf", theirs, 1)
    assert command("convert", "q.gguf", "ours.gguf", *options).exit_code == 0
    require_same("ours.gguf", "theirs.gguf")


def test_a_cast_leaves_what_llama_cpp_needs_in_float32():
    save_gguf("in.gguf", shapes_of(1, experts=2), dtype=np.float32)
    run("llama-quantize", "in.gguf", "theirs.gguf", "f16", 1)
    convert("in.gguf", "ours.gguf", rules.cast("float16"))
    assert types_in("ours.gguf") == types_in("theirs.gguf")


def test_all_metadata_survives():
    def edit(writer):
        writer.add_custom_alignment(256)
        for kind in gguf.GGUFValueType:
            if kind.name not in ("STRING", "ARRAY"):
                writer.add_key_value(f"one.{kind.name}", 1, kind)
                writer.add_key_value(f"many.{kind.name}", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)
        writer.add_array("nested", [["a", "b"], ["c"]])
        writer.add_array("past the first read", [str(number) * 300 for number in range(2000)])
        writer.add_string("clé", "line\n\0")

    save_gguf("in.gguf", shapes_of(1), edit=edit)
    convert("in.gguf", "copy.gguf")
    require_same("copy.gguf", "in.gguf")
    convert("in.gguf", "in.gguf", rules.quantize("q8_0"))
    before, after = (gguf.GGUFReader(path) for path in ("copy.gguf", "in.gguf"))
    for key in before.fields.keys() - {"GGUF.kv_count", "general.file_type"}:
        assert b"".join(map(bytes, before.fields[key].parts)) == b"".join(map(bytes, after.fields[key].parts))
    original = {tensor.name: tensor.data for tensor in before.tensors}
    for tensor in after.tensors:
        assert np.allclose(gguf.dequantize(tensor.data, tensor.tensor_type), original[tensor.name], atol=2e-3)


def test_split_files_are_read():
    save_gguf("in.gguf", shapes_of(2))
    run("llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", "in.gguf", "part")
    parts = sorted(name for name in os.listdir() if name.startswith("part"))
    run("llama-quantize", parts[0], "theirs.gguf", "q4_k_m", 1)
    for part in parts[0], parts[2]:
        convert(part, "ours.gguf", rules.quantize("q4_k_m"))
        require_same("ours.gguf", "theirs.gguf")
    assert "one of the source's parts" in refusal(parts[0], parts[1])
    assert "one of the source's parts" in refusal(parts[0], parts[0])
    os.replace(parts[2], parts[1])
    assert "is another part" in refusal(parts[0], "out.gguf")
    os.replace(parts[1], "renamed.gguf")
    assert f"{parts[1]} does not exist" in refusal(parts[0], "out.gguf")
    assert "does not lead to the others" in refusal("renamed.gguf", "out.gguf")


def test_other_rules_apply_before_a_mix():
    save_gguf("in.gguf", shapes_of(2))
    convert("in.gguf", "out.gguf", rules.drop("output.weight"), rules.quantize("q4_0", match=["token*", "blk.1.*"]))
    types = types_in("out.gguf")
    assert [types[f"{name}.weight"] for name in ("token_embd", "blk.0.attn_q", "blk.1.attn_q")] == [
        "q6_k",
        "f16",
        "q4_0",
    ]
    with pytest.raises(ValueError, match="expected that one last"):
        convert("in.gguf", "out.gguf", rules.quantize("q4_0"), rules.drop("output.weight"))
    with pytest.raises(ValueError, match="too long a name"):
        convert("in.gguf", "out.gguf", rules.rename("output", "x" * 60))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("q.gguf out.gguf --quantize q4_0", "or --dequantize too"),
        ("in.gguf out.gguf --dequantize", "nothing is quantised"),
        ("in.gguf out.gguf --quantize IQ4_XS", "IQ and ternary types and importance matrices"),
        ("iq.gguf out.gguf --dequantize", "iq4_nl, which is left out"),
        ("imatrix.gguf out.gguf --quantize q4_0", "is an importance matrix"),
        ("in.gguf out.gguf --quantize q4_0 --imatrix imatrix.gguf", "importance matrices are left out"),
        ("in.gguf out.gguf --quantize q4_k_xl", "not one of GGUF's mixes"),
        ("in.gguf out.gguf --quantize int8", "GGUF has formats of its own"),
        ("in.gguf out.gguf --quantize q4_0 --block 1,32", "does not apply"),
        ("in.gguf out.gguf --cast int8", "runs no weights of int8"),
        ("in.gguf out.h5ad", "named for another format"),
    ],
)
def test_refusals(arguments, message):
    save_gguf("in.gguf", shapes_of(1))
    save_gguf("imatrix.gguf", shapes_of(1), edit=lambda writer: writer.add_type("imatrix"))
    blocks = {"tensor": np.zeros((2, 18), np.uint8), "raw_dtype": gguf.GGMLQuantizationType.IQ4_NL}
    save_gguf("iq.gguf", {}, edit=lambda writer: writer.add_tensor("output.weight", **blocks))
    convert("in.gguf", "q.gguf", rules.quantize("q8_0"))
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize("name", ["blk.0.attn_q.weight", "blk.0.attn_norm.weight"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_weights_that_are_not_finite_are_refused(name, value, dtype):
    values = np.ones((2, 256), dtype)
    values[1, 77] = value
    save_gguf("in.gguf", shapes_of(1) | {name: values})
    Path("out.gguf").write_bytes(b"earlier")
    assert f"{name!r} has a value that is infinite or NaN" in refusal("in.gguf", "out.gguf", "--quantize", "q4_k_m")
    assert Path("out.gguf").read_bytes() == b"earlier"


@pytest.mark.parametrize("mix", ["q8_0", "q3_k_s", "q4_k_m", "q6_k"])
def test_values_beyond_float16_are_kept_or_refused(mix):
    for value in 5e8, 2e17, -1e20, 3e38:
        save_gguf("in.gguf", {"blk.0.ffn_up.weight": np.full((2, 256), value, np.float32)})
        assert "too large for the float16 scales" in refusal("in.gguf", "out.gguf", "--quantize", mix)
    save_gguf("in.gguf", {"blk.0.ffn_up.weight": np.full((2, 256), 1e5, np.float32)})
    convert("in.gguf", "q.gguf", rules.quantize(mix))
    assert "expected a wider type" in refusal("q.gguf", "out.gguf", "--dequantize")


def test_the_command_imports_little_that_it_does_not_use():
    save_gguf("in.gguf", shapes_of(1))
    program = "import sys; from restride.cli import app; app(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", program, "convert", "in.gguf", "out.gguf", "--quantize", "q8_0"]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "gguf" in modules and not modules & {"ml_dtypes", "torch", "restride.cli.bench", "restride.export"}


def test_other_processes_write_the_same_file():
    save_gguf("in.gguf", shapes_of(1, inner=96))
    convert("in.gguf", "q.gguf", rules.quantize("q6_k"))
    steps = rules.dequantize(), rules.quantize("q4_0")
    convert("q.gguf", "here.gguf", *steps)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        restride.convert("q.gguf", "there.gguf", *steps, executor=executor)
    require_same("there.gguf", "here.gguf")


def test_load_gives_the_values_of_the_gguf_package():
    save_gguf("in.gguf", shapes_of(1, inner=96, experts=2))
    convert("in.gguf", "q.gguf", rules.quantize("q3_k_m"))
    loaded = restride.load("q.gguf", rules.dequantize("float32"))
    for tensor in gguf.GGUFReader("q.gguf").tensors:
        assert np.array_equal(loaded[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))


def test_an_interrupt_leaves_the_source_as_it_was():
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    save_gguf("in.gguf", shapes_of(1))
    before = Path("in.gguf").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        restride.convert("in.gguf", "in.gguf", rules.quantize("q8_0"), progress=interrupt)
    assert (os.listdir(), Path("in.gguf").read_bytes()) == (["in.gguf"], before)


def test_without_the_package_the_extra_is_named(monkeypatch):
    save_gguf("in.gguf", shapes_of(1))
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "restride.files.gguf.source", raising=False)
    assert "pip install 'restride[gguf]'" in refusal("in.gguf", "out.gguf")


def _header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def _tensor(dims, kind=0, offset=0, name=b"t"):
    return struct.pack(f"<Q{len(name)}sI{len(dims)}QIQ", len(name), name, len(dims), *dims, kind, offset)


_KEY = _header(keys=1) + struct.pack("<Qc", 1, b"k")
_ABSURD = {
    "big-endian": _header(version=3 << 24),
    "version 1": _header(version=1),
    "at most 65536 of each": _header(tensors=2**63),
    "a name of": _header(keys=1) + struct.pack("<Q", 2**40),
    "ends inside its header": _KEY + struct.pack("<IIQ", 9, 6, 2**62),
    "strings or more": _KEY + struct.pack("<IIQ", 9, 8, 2**40),
    "too many arrays": _KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000,
    "a value of type 13": _KEY + struct.pack("<I", 13),
    "general.alignment": _header(keys=1) + struct.pack("<Q17sII", 17, b"general.alignment", 4, 0),
    "of 5 dims": _header(1) + _tensor([1] * 5),
    "of type 4": _header(1) + _tensor([32], 4),
    "rows of whole blocks": _header(1) + _tensor([33], 8),
    "under 2^60 values": _header(1) + _tensor([0, 2**63]),
    "is truncated": _header(1) + _tensor([2**50]),
    "at offset 0": _header(2) + _tensor([1]) + _tensor([1], name=b"u"),
    "two tensors of one name": _header(2) + _tensor([1]) + _tensor([1], offset=32),
    "trailing bytes": _header(),
}


@pytest.mark.parametrize("message", _ABSURD)
def test_absurd_headers_are_refused(message):
    Path("in.gguf").write_bytes(_ABSURD[message] + bytes(100))
    assert message in refusal("in.gguf", "out.gguf")


def test_a_file_that_is_cut_anywhere_is_refused():
    save_gguf("in.gguf", {"output.weight": (2, 32)})
    whole = Path("in.gguf").read_bytes()
    for length in range(0, len(whole), 3):
        Path("in.gguf").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            convert("in.gguf", "out.gguf")


def test_a_file_of_metadata_alone_is_copied():
    save_gguf("in.gguf", {})
    convert("in.gguf", "out.gguf")
    require_same("out.gguf", "in.gguf")
