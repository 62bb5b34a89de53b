"""What `restride executorch` prints, writes and refuses, and the two ways to build it into firmware."""

import re
from pathlib import Path
from random import Random

import executorch.version
import pytest
import torch
import torchgen
from embedded.machines import run
from executorch.codegen import gen
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary, serialize_pte_binary
from executorch_kernels.calls import GATHERING, NAMES, case, dim_order_copy, noise, random_cases
from executorch_kernels.gathering_calls import random_gathering_cases
from executorch_kernels.programs import Case, program_bytes
from torchgen.selective_build.selector import SelectiveBuilder
from typer.testing import CliRunner

from restride.cli import app
from restride.export.executorch.pte import read_program

MATRIX = noise((4, 6), torch.float32)
TRANSPOSE = case("permute_copy", MATRIX, [1, 0])


def convert(folder, data, *options):
    (folder / "model.pte").write_bytes(data)
    return CliRunner().invoke(app, ["executorch", str(folder / "model.pte"), "-o", str(folder / "build"), *options])


def test_it_says_what_it_covered_and_left_and_names_stay_text(tmp_path):
    hostile = Case('evil::[bold]x");\n#error \x1b[2J.out', (MATRIX,), MATRIX)
    casts = [dim_order_copy("_to_dim_order_copy", MATRIX, False, dtype) for dtype in (torch.half, torch.complex64)]
    index = torch.tensor([[1, 0]], dtype=torch.int32)
    embedding = case("embedding", MATRIX, index)
    narrow_index = embedding._replace(arguments=(MATRIX, index.short(), -1, False, False))
    pte = deserialize_pte_binary(program_bytes([TRANSPOSE, TRANSPOSE, *casts, embedding, narrow_index, hostile]))
    method, payload = pte.program.execution_plan[0], schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    method.delegates.append(schema.BackendDelegate("XnnpackBackend", payload, []))
    method.chains[0].instructions.append(schema.Instruction(schema.DelegateCall(0, [])))
    result = convert(tmp_path, bytes(serialize_pte_binary(pte)))
    assert result.exit_code == 0, result.output
    assert re.search(r"aten::permute_copy.out +float32, rank 2 +2", result.output)
    assert re.search(r"_to_dim_order_copy.out +float32 to float16, rank 2 +1", result.output)
    assert re.search(r"_to_dim_order_copy.out +it casts float32 to", result.output)
    assert re.search(r"embedding.out +float32, rank 2 to rank 3", result.output)
    assert re.search(r"embedding.out +its index is int16 +1", result.output)
    assert re.search(r"XnnpackBackend +it runs in a delegate +1", result.output)
    assert "[bold]" in result.output and "\x1b" not in result.output
    texts = {path.name: path.read_text() for path in (tmp_path / "build").iterdir()}
    assert not any("evil" in text for text in texts.values())
    assert texts["restride_keys.inc"].count("RESTRIDE_KERNEL") == 3
    assert "restride_copy_32_" in texts["restride_copy.c"] and "restride_copy_8_" not in texts["restride_copy.c"]


def with_weights():
    program = deserialize_pte_binary(program_bytes([TRANSPOSE])).program
    program.constant_buffer.append(schema.Buffer(bytes(5000)))
    return bytes(serialize_pte_binary(PTEFile(program)))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (lambda: b"", "not an ExecuTorch program"),
        (lambda: b"PK\x03\x04" + bytes(100), "not an ExecuTorch program"),
        (lambda: program_bytes([TRANSPOSE])[:200], "is damaged"),
        (lambda: with_weights()[:-1], "its header describes"),
        (lambda: program_bytes([Case("aten::relu.out", (MATRIX,), MATRIX)]), "no call that restride can take"),
    ],
)
def test_refusals_take_one_line_and_write_nothing(tmp_path, data, complaint):
    result = convert(tmp_path, data())
    assert result.exit_code == 1 and complaint in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "build").exists()


def test_a_mutated_program_is_read_or_refused(tmp_path):
    sound, random, refused = with_weights(), Random(0), 0
    for _ in range(500):
        data = bytearray(sound)
        for _ in range(random.randint(1, 4)):
            data[random.randrange(len(sound) - 5000)] = random.choice([0, 1, 127, 255, random.randrange(256)])
        (tmp_path / "model.pte").write_bytes(data)
        try:
            read_program(tmp_path / "model.pte")
        except ValueError:
            refused += 1
    assert 50 < refused < 500


def test_somebody_elses_files_are_kept(tmp_path):
    assert [convert(tmp_path, program_bytes([TRANSPOSE])).exit_code for _ in range(2)] == [0, 0]
    (tmp_path / "build" / "CMakeLists.txt").write_text("project(mine)\n")
    assert "restride did not write it" in convert(tmp_path, program_bytes([TRANSPOSE])).stderr
    assert (tmp_path / "build" / "CMakeLists.txt").read_text() == "project(mine)\n"


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler is not installed" in convert(tmp_path, program_bytes([TRANSPOSE]), "--build").stderr


FIRMWARE = """
cmake_minimum_required(VERSION 3.19)
project(firmware C CXX)
add_subdirectory(build)
add_executable(firmware main.cpp)
target_link_libraries(firmware restride_ops_lib)
"""
MAIN = """
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/kernel/kernel_includes.h>
#include <cstdio>
using namespace torch::executor;
using namespace executorch::runtime;
namespace restride::native {
%s
}
namespace firmware {
namespace internal = executorch::runtime::internal;
const Kernel generated[] = {%s};
}
int main() {
  for (const Kernel& kernel : get_registered_kernels()) {
    if (!kernel.kernel_key_.is_fallback()) std::printf("%%s %%s\\n", kernel.name_, kernel.kernel_key_.data());
  }
  for (const Kernel& kernel : firmware::generated) std::printf("generated %%s\\n", kernel.name_);
}
"""


def test_cmake_builds_it_with_what_executorchs_generator_makes_of_functions_yaml(tmp_path):
    cases = [
        *random_cases(1, len(NAMES)),
        *random_gathering_cases(1, len(GATHERING)),
        *(dim_order_copy(n, MATRIX, False) for n in ("_to_dim_order_copy", "_clone_dim_order")),
    ]
    assert convert(tmp_path, program_bytes([TRANSPOSE, *cases])).exit_code == 0
    aten, selector = Path(torchgen.__file__).parent / "packaged/ATen/native", SelectiveBuilder.get_nop_selector()
    paths = aten / "tags.yaml", aten / "native_functions.yaml", tmp_path / "build/functions.yaml"
    (functions, index), _ = gen.parse_yaml_files(*map(str, paths), None, selector, use_aten_lib=False)
    declarations = [line for f in functions for line in gen.compute_native_function_declaration(f, index)]
    unbox = gen.ComputeCodegenUnboxedKernels(selector, use_aten_lib=False, add_exception_boundary=False)
    kernels = [unbox((f, entry)) for f in functions for entry in index.get_kernels(f).items()]
    (tmp_path / "main.cpp").write_text(MAIN % ("\n".join(declarations), "".join(kernels)))
    (tmp_path / "CMakeLists.txt").write_text(FIRMWARE)
    package = Path(executorch.version.__file__).parent
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out", f"-DCMAKE_PREFIX_PATH={package}")
    run("cmake", "--build", tmp_path / "out")
    printed = run(tmp_path / "out" / "firmware")
    assert "aten::permute_copy.out v1/6;0,1|6;0,1|6;0,1\n" in printed
    assert printed.count("generated") == len(NAMES) + len(GATHERING) + 2
