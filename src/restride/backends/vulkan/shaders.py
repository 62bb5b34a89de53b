"""Putting a shader together: one of the two kernels in wgsl/, with the loads, stores and cast for its two sides."""

from importlib import resources
from string import Template
from typing import NamedTuple

from restride.backends.vulkan.casts import conversion_code
from restride.backends.vulkan.packing import TEXEL_FORMATS
from restride.backends.vulkan.schedule import INVOCATIONS, MAX_AXES, TILE_UNITS, Kernel
from restride.plan.conversion import Conversion

# Bindings. A source buffer is bound twice, as quads and as words.
UNIFORMS, SOURCE, SOURCE_WORDS, DESTINATION, COEFFICIENTS = range(5)


class Family(NamedTuple):
    """All that a shader depends on, besides its kernel. Shapes, indices and packed dims are uniforms."""

    source_unit: int
    destination_unit: int
    reads_texture: bool
    writes_texture: bool
    conversion: Conversion | None


# For each size of unit: a quad's type in a buffer, and expressions that unpack it, pack it and pick out one unit.
_QUAD_TYPES = {1: "u32", 2: "vec2u", 4: "vec4u"}
_UNPACKED = {
    1: "(vec4(quad) >> (8 * LANES)) & vec4(0xff)",
    2: "(quad.xxyy >> vec4u(0, 16, 0, 16)) & vec4(0xffff)",
    4: "quad",
}
_PACKED = {
    1: "quad.x | (quad.y << 8) | (quad.z << 16) | (quad.w << 24)",
    2: "quad.xz | (quad.yw << vec2(16))",
    4: "quad",
}
_UNITS = {
    1: "(source_words[address.x >> 2] >> (8 * u32(address.x & 3))) & 0xff",
    2: "(source_words[address.x >> 1] >> (16 * u32(address.x & 1))) & 0xffff",
    4: "source_words[address.x]",
}

_STORE = "fn store_quad(address: vec3i, values: vec4u, written: vec4<bool>) {"
_STORE_BITS = """
// WGSL has no store narrower than a word, so a word that is partly another invocation's takes two atomics.
fn store_bits(word: i32, bits: u32, mask: u32) {
    if mask == 0xffffffff {
        atomicStore(&destination[word], bits);
    } else if mask != 0 {
        atomicAnd(&destination[word], ~mask);
        atomicOr(&destination[word], bits & mask);
    }
}"""
_SHARED_STORES = {
    1: """
    store_bits(address.x >> 2, pack(values), pack(select(vec4u(), vec4u(0xff), written)));""",
    2: """
    let words = pack(values);
    let masks = pack(select(vec4u(), vec4u(0xffff), written));
    store_bits(address.x >> 1, words.x, masks.x);
    store_bits((address.x >> 1) + 1, words.y, masks.y);""",
    4: """
    if written.x { destination[address.x] = values.x; }
    if written.y { destination[address.x + 1] = values.y; }
    if written.z { destination[address.x + 2] = values.z; }
    if written.w { destination[address.x + 3] = values.w; }""",
}


def shader_source(family: Family, kernel: Kernel) -> str:
    conversion = family.conversion
    parts = [_fragment("addresses")]
    if family.reads_texture or family.writes_texture:
        parts.append(_fragment("texels"))
    if conversion:
        parts += [_fragment("floats"), _fragment("affine") if conversion.affine else "", *conversion_code(conversion)]
    store = _texture_store if family.writes_texture else _buffer_store
    parts += [
        _texture_loads() if family.reads_texture else _buffer_loads(family.source_unit),
        _fragment("runs", FINISH=_converted_run(conversion)),
        store(family.destination_unit, kernel.shares_quads),
        _fragment(kernel.name),
    ]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _fragment(name: str, **values: str) -> str:
    text = resources.files(__package__).joinpath("wgsl", f"{name}.wgsl").read_text("utf-8")
    return Template(text).substitute(values, INVOCATIONS=INVOCATIONS, MAX_AXES=MAX_AXES, TILE_UNITS=TILE_UNITS)


def _converted_run(conversion: Conversion | None) -> str:
    if conversion is None:
        return "return run;"
    if not conversion.affine:
        return "return vec4(convert(run.x), convert(run.y), convert(run.z), convert(run.w));"
    return (
        "let at = address.w + vec4i(min(LANES, vec4(count - 1))) * copy.step.w;\n"
        "    return vec4(convert(run.x, at.x), convert(run.y, at.y), convert(run.z, at.z), convert(run.w, at.w));"
    )


def _buffer_loads(unit: int) -> str:
    return f"""
@group(0) @binding({SOURCE}) var<storage, read> source: array<{_QUAD_TYPES[unit]}>;
@group(0) @binding({SOURCE_WORDS}) var<storage, read> source_words: array<u32>;

fn load_quad(address: vec3i) -> vec4u {{
    let quad = source[address.x >> 2];
    return {_UNPACKED[unit]};
}}

fn load_unit(address: vec3i) -> u32 {{
    return {_UNITS[unit]};
}}"""


def _texture_loads() -> str:
    return f"""
@group(0) @binding({SOURCE}) var source: texture_3d<u32>;

fn load_quad(address: vec3i) -> vec4u {{
    return textureLoad(source, texel(address, copy.source_packed_dim), 0);
}}

fn load_unit(address: vec3i) -> u32 {{
    return rotate(load_quad(address), u32(address.x)).x;
}}"""


def _buffer_store(unit: int, shares_quads: bool) -> str:
    element = _QUAD_TYPES[unit] if not shares_quads else "u32" if unit == 4 else "atomic<u32>"
    parts = [f"@group(0) @binding({DESTINATION}) var<storage, read_write> destination: array<{element}>;"]
    if unit < 4:
        parts.append(f"fn pack(quad: vec4u) -> {_QUAD_TYPES[unit]} {{\n    return {_PACKED[unit]};\n}}")
    if shares_quads:
        parts += [_STORE_BITS.strip()] * (unit < 4) + [f"{_STORE}{_SHARED_STORES[unit]}\n}}"]
    else:
        padded = "select(vec4u(), values, written)"
        parts.append(f"{_STORE}\n    destination[address.x >> 2] = {f'pack({padded})' if unit < 4 else padded};\n}}")
    return "\n\n".join(parts)


def _texture_store(unit: int, shares_quads: bool) -> str:
    access, others = ("read_write", "textureLoad(destination, at)") if shares_quads else ("write", "vec4u()")
    return f"""
@group(0) @binding({DESTINATION}) var destination: texture_storage_3d<{TEXEL_FORMATS[unit]}, {access}>;

{_STORE}
    let at = texel(address, copy.destination_packed_dim);
    textureStore(destination, at, select({others}, values, written));
}}"""
