""".safetensors files, as lazy tensors."""

import os
from collections.abc import Mapping
from typing import BinaryIO, cast

import numpy as np

from restride.files.checkpoint import Entry, label
from restride.files.lazy import InputFile, Lazy, Stored
from restride.files.safetensors_header import BITS, Header, encode_header, read_header
from restride.files.type_names import SAFETENSORS_DTYPES, safetensors_name
from restride.files.writer import Contents


def read(file: BinaryIO, shard: str) -> tuple[dict[str, Entry], Header]:
    """The tensors in the order of their data, and the rest of the header."""
    header, names = read_header(file)
    input, data_start, entries = InputFile.of(file.name, os.fstat(file.fileno())), file.tell(), {}
    for name in names:
        described = header.pop(name)
        start, end = described["data_offsets"]
        if described["dtype"] in SAFETENSORS_DTYPES:
            tensor = Stored(input, data_start + start, described["shape"], SAFETENSORS_DTYPES[described["dtype"]])
        else:
            tensor = Stored(input, data_start + start, [end - start], np.dtype(np.uint8))
        entries[name] = Entry(tensor, shard, described)
    return entries, header


def contents(entries: Mapping[str, Entry], rest_of_header: Header) -> Contents:
    """The file for `entries`, in which `conventions.taken_apart` has split every `Quantized` into data and scales."""
    header, tensors = {}, {name: cast(Lazy, entry.tensor) for name, entry in entries.items()}
    for name, entry in entries.items():
        if not safetensors_name(tensors[name].dtype):
            raise TypeError(f"{label(name)} is {tensors[name].dtype}, which safetensors lacks: cast it, or drop it")
        described = {"dtype": safetensors_name(tensors[name].dtype), "shape": list(tensors[name].shape)}
        header[name] = {**entry.header, **({} if entry.is_packed else described)}
    # Wide elements go first, which keeps every tensor aligned.
    names, end = sorted(header, key=lambda name: -BITS[header[name]["dtype"]]), 0
    for name in names:
        header[name]["data_offsets"] = [end, end := end + tensors[name].nbytes]
    return Contents(encode_header(rest_of_header | header), [tensors[name] for name in names])
