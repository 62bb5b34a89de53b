"""The released version's documented examples still run, and print what they showed."""

import doctest
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from promises.released import RELEASED
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import restride
import restride.vulkan
from restride.cli import app

from support.cases import ROOT
from support.checkpoints import assert_same_tensors, llama, load_folder, save_folder
from support.configure import configured
from support.tools import require, tool

EXAMPLES = RELEASED["pycon"] | RELEASED["docstrings"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def run_command(line):
    result = CliRunner().invoke(app, shlex.split(line)[1:])
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


@pytest.mark.parametrize("page", EXAMPLES)
def test_python_examples(page):
    text = "\n".join(EXAMPLES[page])
    if "import restride.vulkan" in text:
        require(restride.vulkan.adapter_names(), "needs wgpu and a Vulkan driver")
    examples = doctest.DocTestParser().get_doctest(text, {"np": np, "restride": restride}, page, None, 0)
    with configured():
        failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted and not failed


def test_commands_print_what_they_showed():
    _, *sessions = "\n".join(RELEASED["console"]["docs/layouts.md"]).split("$ ")
    for line, _, shown in (session.partition("\n") for session in sessions):
        # The page left out the space that ends each row of a drawing.
        printed = run_command(line).replace(" \n", "\n")
        assert doctest.OutputChecker().check_output(shown.strip(), printed.strip(), doctest.ELLIPSIS), printed


@pytest.mark.parametrize(
    ("line", "printed"),
    [("restride explain --shape 2,3 --permute 1,0", "(3,2):(1,3)"), ('restride layout "(4,8):(8,1)"', "31")],
)
def test_the_commands_of_the_api_page(line, printed):
    assert printed in run_command(line)


def test_the_convert_commands():
    volume, matrix, cast, checkpoint = filter(None, RELEASED["sh"]["docs/files.md"])
    array = np.arange(24, dtype=np.int16).reshape(4, 3, 2)
    for line, given, expected in (
        (volume, array, array.T.astype(np.float32)),
        (matrix, array[..., 0], array[..., 0].reshape(2, 2, 3).swapaxes(0, 1)),
        (cast, array, array.astype(np.float16)),
    ):
        np.save("in.npy", given)
        run_command(line)
        np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)
    save_file({"h.c_attn.weight": array[0], "other": array[1]}, "model.safetensors")
    run_command(checkpoint)
    np.testing.assert_equal(load_file("out.safetensors"), {"h.c_attn.weight": array[0].T, "other": array[1]})


def test_the_checkpoint_commands():
    quantize, dequantize, cast, transpose = filter(None, RELEASED["sh"]["docs/checkpoints.md"])
    fused = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    tensors = llama(hidden=256, inner=384) | {"h.0.c_attn.weight": fused}
    save_folder("model", tensors)
    for line in (quantize, dequantize, cast, transpose):
        run_command(line)
    name = "model.layers.0.mlp.down_proj.weight"
    assert load_folder("model-fp8")[f"{name}_scale_inv"].shape == (2, 3)
    torch.testing.assert_close(load_folder("model-bf16"), tensors, rtol=0.07, atol=1e-3)
    assert_same_tensors(load_folder("model-half"), {name: tensor.half() for name, tensor in tensors.items()})
    assert_same_tensors(load_folder("turned"), tensors | {"h.0.c_attn.weight": fused.T})


def test_the_export_command_and_its_caller():
    run_command(RELEASED["sh"]["docs/embedded.md"][0])
    # The page's second block declares the functions again, which is an error if their types have changed.
    main = [
        "static float image[3 * 96 * 96] = {0, 7};",
        "int main(void) { return prepare(image) || planar[96 * 96] != 7; }",
    ]
    Path("main.c").write_text("\n".join([*RELEASED["c"]["docs/embedded.md"], *main, ""]))
    subprocess.run([tool("cc"), "-std=c99", "-Ibuild", "main.c", "build/to_planar.c", "-o", "main"], check=True)
    assert subprocess.run(["./main"]).returncode == 0


@pytest.mark.parametrize("name", RELEASED["programs"])
def test_example_programs(name, capsys):
    lines, today = RELEASED["programs"][name], ROOT / name
    if today.exists() and today.read_text().splitlines() == lines:
        pytest.skip("it has not changed, and tests/project runs it")
    exec("\n".join(lines), {"__name__": "__main__"})
    assert "matches" in capsys.readouterr().out
