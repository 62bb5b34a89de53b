"""What a firmware engineer meets: the command, the error codes, casts, other compilers and refusals."""

import json

import numpy as np
import pytest
from embedded.exports import ALIGNMENT, BLANK, INDEX, LAYOUT, NULL, OK, OVERFLOW, OVERLAP, compiled
from embedded.machines import MACHINES, OBJECT_TARGETS, WARNINGS, Buffer, integers, run, start, start_c
from typer.testing import CliRunner

import restride
from restride.cli import app

from support.casts import assert_same_values, interesting_values, reference_cast, reference_scaled
from support.operations import Operation

TRANSPOSE = Operation("permute_copy", ((1, 0),), {})
MOST = 2**31 - 1


def dynamic(shape, dtype="f4"):
    return restride.from_dlpack(np.empty(shape, dtype)).mark_layout_dynamic()


@pytest.mark.parametrize("machine", MACHINES)
def test_errors_write_nothing(machine, tmp_path):
    kernels = [
        compiled(TRANSPOSE, dynamic((4, 6))),
        compiled(Operation("select_copy", (0, 3), {}), dynamic((4, 6))),
        compiled(TRANSPOSE, np.empty((4, 6), "f4")),
    ]
    source, blank = Buffer(bytes(128)), Buffer(BLANK * 96)
    calls = [
        (0, source, blank, (4, -6), None, LAYOUT),
        (0, source, blank, (4, 3), (6, 2), LAYOUT),
        (0, source, blank, (1 << 16, 1 << 16), None, OVERFLOW),
        (0, source, blank, (MOST, MOST), (0, 1), OVERFLOW),
        (0, source, blank, (4, 6), (MOST, 1), OVERFLOW),
        (0, source, blank, (4, 6), (-MOST - 1, 1), OVERFLOW),
        (0, source, blank, None, None, NULL),
        (0, None, blank, (4, 6), None, NULL),
        (0, source, None, (4, 6), None, NULL),
        (0, source, 92, (4, 6), None, OVERLAP),
        (0, None, None, (0, 6), None, OK),
        (1, source, blank, (3, 6), None, INDEX),
        (2, source, blank, (6, 4), None, LAYOUT),
        (2, source, blank, None, (7, 1), LAYOUT),
    ]
    if machine == "strict":
        kernels.append(compiled(TRANSPOSE, dynamic((4, 6)), dtype="i2"))
        calls.append((3, source._replace(slack=1), blank, (4, 6), None, ALIGNMENT))
    with start(machine, tmp_path, kernels) as runner:
        for kernel, src, dst, shape, strides, status in calls:
            reply = runner.call(2 * kernel, [src, dst, integers(shape), integers(strides)])
            assert reply.status == status, (kernel, shape, strides)
            assert reply.written == (blank.data if dst is blank else b"")
        assert runner.call(4, [source, blank, None, None]).written == bytes(96)


NATIVE_CASTS = [("uint8", "float32"), ("float32", "int8"), ("float64", "uint32"), ("int16", "bool"), ("int64", "int8")]
OTHER_CASTS = [("float32", "float16"), ("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "uint8")]
OTHER_CASTS += [("float32", "float8_e4m3fn")]


@pytest.mark.parametrize("machine", ["host", "strict", "aarch64", "x86_64", "riscv64"])
def test_casts(machine, tmp_path):
    casts = NATIVE_CASTS + OTHER_CASTS * (machine in OBJECT_TARGETS)
    matrices = [np.resize(interesting_values(source), (131, 37)) for source, _ in casts]
    kernels = [compiled(TRANSPOSE, dynamic((4, 6), source), dtype=result) for source, result in casts]
    with start(machine, tmp_path, kernels) as runner:
        for index, (matrix, (_, result)) in enumerate(zip(matrices, casts)):
            expected = reference_cast(np.ascontiguousarray(matrix.T), result)
            buffers = Buffer(matrix.tobytes()), Buffer(BLANK * expected.nbytes), integers(matrix.shape)
            reply = runner.call(2 * index, buffers)
            assert reply.status == OK
            assert_same_values(np.frombuffer(reply.written, result).reshape(expected.shape), expected)


@pytest.mark.parametrize("machine", ["host", "aarch64"])
def test_a_scale_and_a_bias_for_each_channel(machine, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (9, 21, 3), np.uint8)
    scale, bias = np.float32([0.1, 0.7, 3]).reshape(3, 1, 1), np.float32([-1, 0.3, 2]).reshape(3, 1, 1)
    kernel = compiled(Operation("permute_copy", ((2, 0, 1),), {}), image, dtype="f4", scale=scale, bias=bias)
    with start(machine, tmp_path, [kernel]) as runner:
        reply = runner.call(0, [Buffer(image.tobytes()), Buffer(BLANK * 4 * image.size)])
    assert reply.written == (image.transpose(2, 0, 1) * scale + bias).tobytes()


@pytest.mark.parametrize("machine", ["host", "strict", "aarch64"])
def test_wide_types_are_scaled_in_float64(machine, tmp_path):
    cases = [("i4", 2**24 + 1, 0, "i4"), ("f8", 1700000001.25, -17e8, "f4"), ("u4", 2**32 - 1, 3 - 2**32, "u1")]
    matrices = [np.full((4, 37), value, source) for source, value, *_ in cases]
    kernels = [compiled(TRANSPOSE, matrix, bias=case[2], dtype=case[3]) for matrix, case in zip(matrices, cases)]
    with start(machine, tmp_path, kernels) as runner:
        for index, (matrix, (_, value, bias, name)) in enumerate(zip(matrices, cases)):
            expected = np.full(matrix.size, value + bias, name)
            reply = runner.call(2 * index, [Buffer(matrix.tobytes()), Buffer(BLANK * expected.nbytes)])
            assert reply.written == expected.tobytes()


@pytest.mark.parametrize("machine", ["host", "strict", "aarch64"])
def test_a_scaled_integer_rounds_to_even_along_any_dims(machine, tmp_path):
    planes = np.concatenate([np.arange(-600, 600, dtype="f4") / 2, interesting_values("float32")[::3]])
    planes = np.resize(planes, (3, 40, 21))
    scale, bias, names = np.float32([1, 1, -3]), np.arange(21.0)[:, None], ["uint8", "int32", "uint64"]
    operation = Operation("permute_copy", ((1, 2, 0),), {})
    kernels = [compiled(operation, planes, dtype=name, scale=scale, bias=bias) for name in names]
    with start(machine, tmp_path, kernels) as runner:
        for index, name in enumerate(names):
            expected = reference_scaled(planes.transpose(1, 2, 0), scale, bias, name)
            reply = runner.call(2 * index, [Buffer(planes.tobytes()), Buffer(BLANK * expected.nbytes)])
            assert reply.written == expected.tobytes()


@pytest.mark.parametrize("target", ["c", "aarch64"])
def test_complex_casts_are_refused(target, tmp_path):
    with pytest.raises(TypeError, match="expected a real result"):
        compiled(TRANSPOSE, np.ones((4, 6), "f4"), dtype="complex64").export(tmp_path, "widen", target)


def export(folder, *options, pattern="n h w c -> n c h w"):
    return CliRunner().invoke(app, ["export", pattern, "--name", "to_planar", "-o", str(folder), *options])


def test_the_command_makes_unnamed_axes_dynamic(tmp_path):
    assert export(tmp_path, "--dtype", " Float32", "--axis", "c = 3", "--target", "C").exit_code == 0
    array = np.arange(2 * 5 * 7 * 3, dtype="f4").reshape(2, 5, 7, 3)
    buffers = Buffer(array.tobytes()), Buffer(BLANK * array.nbytes)
    with start_c("host", tmp_path, ["to_planar"]) as runner:
        assert runner.call(0, [*buffers, integers(array.shape)]).written == array.transpose(0, 3, 1, 2).tobytes()
        assert runner.call(0, [*buffers, integers((2, 5, 3, 7))]).status == LAYOUT


@pytest.mark.parametrize("options", [("--dtype", "uint8"), ("--dtype", "float32", "--cast", "int8")])
def test_the_source_is_clean_and_freestanding_in_both_languages(tmp_path, options):
    assert export(tmp_path, *options).exit_code == 0
    source, compiled_file = tmp_path / "to_planar.c", tmp_path / "to_planar.o"
    text = source.read_text() + source.with_suffix(".h").read_text()
    includes = {line.split()[1] for line in text.splitlines() if line.startswith("#include")}
    assert includes <= {"<stdint.h>", "<stddef.h>", '"to_planar.h"'}
    for compiler in (["gcc", "-std=c99", "-pedantic", "-O3"], ["gcc", "-Os"], ["g++", "-x", "c++", "-O2"]):
        run(*compiler, *WARNINGS, "-ffreestanding", "-fno-stack-protector", "-c", source, "-o", compiled_file)
        assert run("nm", "--undefined-only", compiled_file) == ""
        assert " T to_planar\n" in run("nm", compiled_file)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--name", "to planar"), "not a C identifier"),
        (("--name", "../f"), "not a C identifier"),
        (("--name", "f(void);int g"), "not a C identifier"),
        (("--name", "int"), "reserved"),
        (("--name", "memcpy"), "reserved"),
        (("--target", "z80"), "unknown"),
        (("--target", "thumbv7em-none-eabi", "--cpu", "cortex-z9"), "cortex-m4"),
        (("--cast", "float16"), "object target"),
        (("--axis", "q=3"), "q"),
        (("--axis", "h=65536", "--axis", "w=65536"), "too large"),
    ],
)
def test_refusals_write_nothing(tmp_path, options, complaint):
    result = export(tmp_path / "build", *options)
    assert result.exit_code != 0 and complaint in result.output
    assert not (tmp_path / "build").exists()


def test_a_field_name_cannot_end_the_comment(tmp_path):
    kernel = compiled(TRANSPOSE, np.empty((4, 6), [("*/\n#error ??/", "f4")]))
    source, _ = kernel.export(tmp_path, "copy")
    run("gcc", "-std=c99", *WARNINGS, "-fsyntax-only", source)
    assert "#error" in source.read_text().partition("*/")[0]


def test_the_benchmark():
    result = CliRunner().invoke(app, ["bench", "embedded", "--quick", "--json"])
    assert result.exit_code == 0, result.output
    for row in json.loads(result.stdout)["results"]:
        assert set(row["seconds"]) == {"portable", "exported", "jit"} and min(row["code bytes"].values()) > 0
