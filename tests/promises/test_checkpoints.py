"""Checkpoints of format version 1 still open. Beside each folder lie the values that its own release read from it."""

from pathlib import Path

import pytest
from promises.record_checkpoints import CASES, FOLDER
from safetensors.torch import load_file

from support.checkpoints import assert_same_tensors, config_of, convert, load_folder


@pytest.mark.parametrize("case", CASES)
def test_a_released_checkpoint_is_copied_and_dequantised(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert(str(FOLDER / case), "copy", "--cast", "bfloat16")
    assert_same_tensors(load_folder("copy"), load_folder(FOLDER / case))
    assert Path("copy/config.json").read_bytes() == (FOLDER / case / "config.json").read_bytes()
    convert("copy", "values", "--dequantize")
    assert_same_tensors(load_folder("values"), load_file(FOLDER / f"{case}.safetensors"))
    assert config_of("values").keys() == {"model_type", "dtype"}
