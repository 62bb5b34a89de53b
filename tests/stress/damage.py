"""Random changes to bytes, to JSON and to the header of a .safetensors file."""

import copy
import json
import math

_NUMBERS = [0, 1, -1, 2, 3, 32, 127, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 10**400]
_WORDS = [
    *("", " ", ".", "a\nb", "\0", "\ud800", "é", "\x1b[2J", "x" * 5000),
    *("BF16", "F32", "F64", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F4", "F6_E2M3", "U8", "I8", "I16", "BOOL", "C64"),
    *("float16", "fp8", "mxfp4", "mxfp8", "compressed-tensors", "int-quantized", "tensor", "channel", "group"),
    *("I32", "gptq", "gptq_v2", "awq", "modelopt", "NVFP4", "pack-quantized", "nvfp4-pack-quantized"),
    *("config.json", "model.safetensors", "model.safetensors.index.json", "missing.safetensors", "../outside"),
]
_KEYS = [
    *("__metadata__", "metadata", "weight_map", "total_parameters", "shape", "dtype", "vocab_size", "text_config"),
    *("quantization_config", "quant_method", "weight_block_size", "config_groups", "group_size", "block_structure"),
    *("bits", "dynamic", "desc_act", "ignore", "num_bits", "symmetric", "actorder", "quant_algo", "quantization"),
]
_OTHERS = [None, True, False, 1.5, 32.0, math.nan, math.inf, [], {}, [[]], {"": {}}, [1] * 70, [0, 2**62, 2**62]]
_SYNTAX = [b"[" * 5000, b'{"a":' * 600, b"9" * 5000, b"\xef\xbb\xbf", b"\xff", b'"', b",", b"\\u", b"1e999", b" "]


def damaged_bytes(generator, data):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 4])):
        at, width = generator.randrange(len(data) + 1), generator.choice([1, 2, 4, 4, 8])
        match generator.choice(["byte", "byte", "number", "number", "nudge", "nudge", "repeat", "insert", "cut"]):
            case "byte":
                data[at : at + 1] = generator.randbytes(1)
            case "number" | "nudge" as how:
                at -= at % width
                near = int.from_bytes(data[at : at + width], "little") + generator.choice([-8, -4, -1, 1, 4, 8])
                number = near if how == "nudge" else generator.choice(_NUMBERS)
                data[at : at + width] = (number % 256**width).to_bytes(width, "little")
            case "repeat":
                part = data[(start := generator.randrange(len(data) + 1)) : start + 4 * width]
                data[at : at + len(part)] = part
            case "insert":
                data[at:at] = generator.choice(_SYNTAX)
            case "cut":
                del data[at : generator.choice([at + width, len(data)])]
    return bytes(data)


def _places(value):
    """Every container inside `value`, once with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def damaged_json(generator, text):
    """Usually still JSON, so that it gets past the parser."""
    if generator.random() < 0.15:
        return damaged_bytes(generator, text)
    holder = [json.loads(text)]
    for _ in range(generator.choice([1, 1, 1, 2, 3])):
        places = list(_places(holder))
        container, key = generator.choice(places)
        own = [inner[its_key] for inner, its_key in places]
        pair = generator.choices(_NUMBERS, k=2)
        value = copy.deepcopy(generator.choice(generator.choice([_NUMBERS, _WORDS, _OTHERS, own, [pair]])))
        how = "replace" if container is holder else generator.choice(["replace", "replace", "remove", "rename", "add"])
        if how == "replace":
            container[key] = value
        elif how == "remove":
            del container[key]
        elif isinstance(container, list):
            container.insert(key, value)
        else:
            name = generator.choice(generator.choice([_KEYS, _WORDS, [f"{key}_scale", f"{key}_scale_inv"]]))
            container[name] = container.pop(key) if how == "rename" else value
    return json.dumps(holder[0]).encode()


def damaged_safetensors(generator, data):
    end = 8 + int.from_bytes(data[:8], "little")
    match generator.choice(["bytes", "json", "json", "metadata", "tensor", "tensor"]):
        case "bytes":
            return damaged_bytes(generator, data[:end]) + data[end:]
        case "json":
            text, payload = damaged_json(generator, data[8:end]), data[end:]
        case "metadata":
            header, payload = json.loads(data[8:end]), data[end:]
            described = header["__metadata__"].get("quantization_config", '{"quant_method": "fp8"}').encode()
            header["__metadata__"]["quantization_config"] = damaged_json(generator, described).decode("latin-1")
            text = json.dumps(header).encode()
        case "tensor":
            text, payload = _with_another_tensor(generator, json.loads(data[8:end]), data[end:])
    return len(text).to_bytes(8, "little") + text + payload


def _with_another_tensor(generator, header, payload):
    """One tensor gets another shape or dtype, and bytes to match, so that the file is sound but unexpected."""
    tensors = [entry for name, entry in header.items() if name != "__metadata__"]
    chosen, bits = generator.choice(tensors), {"BF16": 16, "F32": 32, "F8_E4M3": 8, "F8_E8M0": 8, "U8": 8, "I8": 8}
    bits |= {"F16": 16, "I32": 32, "I64": 64}
    if generator.random() < 0.5:
        bits |= {"F4": 4, "F6_E2M3": 6, "BOOL": 8, "F64": 64, "C64": 64}
        chosen["dtype"] = generator.choice(list(bits))
    shape, huge = chosen["shape"], generator.choice(_NUMBERS[7:14])
    empty = [[0], [0, *shape[1:]], [*shape[:-1], 0], [0, huge], [huge, 0], [huge, 0, huge], [0, 0]]
    others = [[], [1], [1, 1], shape[::-1], shape[1:], [math.prod(shape)], [1, *shape], [*[1] * 64, *shape]]
    chosen["shape"] = generator.choice(generator.choice([empty, others, [shape]]))
    rebuilt = b""
    for entry in tensors:
        data = payload[slice(*entry["data_offsets"])]
        if entry is chosen:
            data = generator.randbytes(math.prod(entry["shape"]) * bits[entry["dtype"]] // 8)
        entry["data_offsets"] = [len(rebuilt), len(rebuilt := rebuilt + data)]
    return json.dumps(header).encode(), rebuilt
