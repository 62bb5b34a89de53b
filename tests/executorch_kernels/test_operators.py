"""The built library in ExecuTorch's real runtime, against torch and against the portable kernels, bit for bit."""

import ctypes
import os
import shutil

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.runtime import Runtime
from executorch_kernels.calls import case, chosen_cases, noise, random_cases
from executorch_kernels.gathering_calls import cast_cases, chosen_gathering_cases, random_gathering_cases
from executorch_kernels.programs import program_bytes
from typer.testing import CliRunner

from restride.cli import app
from restride.export.executorch.library import build

from support.cases import ROOT, outside_cases
from support.tools import tool

EXAMPLES = int(os.environ.get("RESTRIDE_TEST_EXAMPLES", 0))
INVALID_ARGUMENT = "0x12"
# Counts the copies, which shows that the runtime took these kernels.
COUNTER = """
#include <stdint.h>
extern "C" {
__attribute__((visibility("default"))) long copies;
int __real_restride_copy(const void *, void *, int32_t, const int32_t *, int32_t);
int __wrap_restride_copy(const void *src, void *dst, int32_t itemsize, const int32_t *dims, int32_t rank) {
  copies++;
  return __real_restride_copy(src, dst, itemsize, dims, rank);
}
void *__real_memcpy(void *, const void *, unsigned long);
void *__wrap_memcpy(void *dst, const void *src, unsigned long bytes) {
  // A copy to a caller's variable writes no tensor.
  copies += (uintptr_t)dst - (uintptr_t)__builtin_frame_address(0) > 1 << 16;
  return __real_memcpy(dst, src, bytes);
}
}
"""


class Attention(torch.nn.Module):
    def forward(self, image, tokens):
        patches = torch.nn.functional.pixel_unshuffle(torch.nn.functional.pad(image, (1, 1, 2, 0)), 2)
        patches = patches.to(memory_format=torch.channels_last).relu().flatten(2).transpose(1, 2)
        sequence = torch.cat([tokens.expand(image.shape[0], -1, -1), patches.flip(1)], 1)
        heads = sequence.unflatten(2, (3, 4)).permute(0, 2, 1, 3)
        scores = (heads @ heads.transpose(2, 3))[:, 1:, ::2].select(3, -1)
        first, rest = scores.split([1, 1], 1)
        best = scores.argmax(2, keepdim=True)
        chosen = scores.gather(2, best).repeat(1, 1, 3)[:, :, best[0, :, 0] % 3].index_select(1, best[0, 0] % 2)
        return torch.cat([first, rest, chosen, torch.nn.functional.embedding(best[:, 0] % 2, tokens[0])], 2).half()


def view_ops():
    if not (ROOT.parent / "shared").exists():
        return []
    rows = outside_cases("view_ops")
    return [case(row["op"], noise(row["shape"], getattr(torch, row["dtype"])), *row["args"]) for row in rows]


def load(data, name):
    """The program comes too, because the method does not keep it alive."""
    program = Runtime.get().load_program(data)
    return program.load_method(name), program


@pytest.fixture(scope="module")
def model():
    """One method that was loaded before the library, and so has the portable kernels, and its program."""
    batch = {"image": {0: torch.export.Dim("batch", min=1, max=4)}, "tokens": None}
    exported = torch.export.export(Attention(), (torch.ones(2, 3, 10, 14), torch.ones(1, 2, 12)), dynamic_shapes=batch)
    # ExecuTorch's verifier would fix the batch's size.
    data = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False)).to_executorch().buffer
    return load(data, "forward"), data


@pytest.fixture(scope="module")
def cases():
    return {
        "random": random_cases(EXAMPLES, EXAMPLES or 700),
        "gathering": random_gathering_cases(EXAMPLES, EXAMPLES or 600),
        "casts": cast_cases(),
        "chosen": chosen_cases() + chosen_gathering_cases(),
        "outside": view_ops(),
    }


@pytest.fixture(scope="module")
def programs(cases):
    return {kind: program_bytes(calls) for kind, calls in cases.items() if calls}


@pytest.fixture(scope="module")
def library(model, programs, tmp_path_factory):
    """One library for every test's keys, with undefined behaviour trapped, and a span that a test can pass."""
    folder, keys = tmp_path_factory.mktemp("library"), set()
    (folder / "counter.cpp").write_text(COUNTER)
    for name, data in {"model": model[1], **programs}.items():
        (folder / f"{name}.pte").write_bytes(data)
        result = CliRunner().invoke(app, ["executorch", str(folder / f"{name}.pte"), "-o", str(folder)])
        assert result.exit_code == 0, result.output
        keys |= set((folder / "restride_keys.inc").read_text().splitlines())
    (folder / "restride_keys.inc").write_text("\n".join(sorted(keys)) + "\n")
    flags = "-O0 -Wall -Wextra -Werror -fsanitize=undefined -fno-sanitize-recover=all -DRESTRIDE_SPAN_LIMIT=40000"
    counted = "-fno-builtin-memcpy -Wl,--wrap=restride_copy,--wrap=memcpy"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", tool("g++"))
        patch.setenv(
            "CXXFLAGS",
            f"{flags} {counted} {folder}/counter.cpp {os.environ.get('CXXFLAGS', '')}",
        )
        path = build(folder)
    loaded = ctypes.CDLL(str(path))
    # A second library with the same keys must not abort.
    ctypes.CDLL(shutil.copy(path, folder / "second.so"))
    return ctypes.c_long.in_dll(loaded, "copies")


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()


def is_right(program, index, call, copies):
    method, before = program.load_method(str(index)), copies.value
    try:
        results = method.execute(call.inputs)
    except RuntimeError as error:
        return call.fails and INVALID_ARGUMENT in str(error) and copies.value == before
    copied = copies.value > before or not any(result.numel() for result in results)
    return not call.fails and copied and list(map(bits, results)) == list(map(bits, call.results))


@pytest.mark.parametrize("kind", ["random", "gathering", "casts", "chosen", "outside"])
def test_results_are_torchs_and_bad_arguments_fail(library, cases, programs, kind):
    if not cases[kind]:
        pytest.skip("../shared/cases is absent")
    program = Runtime.get().load_program(programs[kind])
    wrong = [repr(call) for index, call in enumerate(cases[kind]) if not is_right(program, index, call, library)]
    assert not wrong, "\n".join(wrong[:20])


def test_a_model_with_dynamic_shapes_gives_the_same_bits(library, model):
    ((portable, _), data), generator = model, torch.Generator().manual_seed(0)
    ours, _program = load(data, "forward")
    for batch in (3, 1, 4):
        inputs = torch.randn(batch, 3, 10, 14, generator=generator), torch.randn(1, 2, 12, generator=generator)
        before = library.value
        expected = bits(portable.execute(inputs)[0])
        assert library.value == before
        assert bits(ours.execute(inputs)[0]) == expected
        assert library.value >= before + 10
