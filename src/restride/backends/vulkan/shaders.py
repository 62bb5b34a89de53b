"""Putting a shader together: one of the bodies in wgsl/, with the loads, stores and cast for its two sides."""

from importlib import resources
from string import Template
from typing import NamedTuple

from restride.backends.vulkan.packing import TEXEL_FORMATS
from restride.backends.vulkan.schedule import INVOCATIONS, MAX_LOOPS, SHAPE_WORDS, TILE_WORDS, Shader
from restride.plan.conversion import Conversion

# Bindings. A source buffer is bound twice, as quads and as words.
UNIFORMS, SOURCE, SOURCE_WORDS, DESTINATION, COEFFICIENTS, SOURCE_INDEX, DESTINATION_INDEX, REPORT = range(8)


class ShaderFamily(NamedTuple):
    """All that the WGSL depends on, besides its `Shader`. Shapes, indices and packed dims are read at run time."""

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
_PUT_WORDS = {
    1: "tile[at] = pack(values);",
    2: """let words = pack(values);
    tile[at] = words.x;
    tile[at + 1] = words.y;""",
    4: """tile[at] = values.x;
    tile[at + 1] = values.y;
    tile[at + 2] = values.z;
    tile[at + 3] = values.w;""",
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
_QUAD_STRUCT = """
// A store to one lane of a vector may write them all, and a store to one member of a struct may not.
struct Quad {
    @align(16) x: u32,
    y: u32,
    z: u32,
    w: u32,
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
    let at = address.x >> 2;
    if all(written) {
        destination[at] = Quad(values.x, values.y, values.z, values.w);
        return;
    }
    if written.x { destination[at].x = values.x; }
    if written.y { destination[at].y = values.y; }
    if written.z { destination[at].z = values.z; }
    if written.w { destination[at].w = values.w; }""",
}


def shader_source(family: ShaderFamily, shader: Shader) -> str:
    unit = family.destination_unit
    store = _texture_store if family.writes_texture else _buffer_store
    parts = [
        _fragment("addresses", UNITS_PER_WORD=4 // unit),
        _fragment("texels") if family.reads_texture or family.writes_texture else "",
        conversion_source(family.conversion) if family.conversion else "",
        _convert_quad(family.conversion),
        _texture_loads() if family.reads_texture else _buffer_loads(family.source_unit),
        _fragment("runs"),
        f"fn pack(quad: vec4u) -> {_QUAD_TYPES[unit]} {{\n    return {_PACKED[unit]};\n}}" if unit < 4 else "",
        store(unit, shader.shares_quads),
        _fragment("items") if shader.name.startswith("item_") else "",
        _fragment(shader.name, PUT_WORDS=_PUT_WORDS[unit]),
        _fragment("rows") if shader.name != "transpose" else "",
    ]
    return _paragraphs(parts) + "\n"


def conversion_source(conversion: Conversion) -> str:
    """The function `convert`, and all that it needs."""
    affine = _fragment("affine") if conversion.affine else ""
    return _paragraphs([_fragment("floats"), affine, *conversion_code(conversion)])


def _paragraphs(parts: list[str]) -> str:
    return "\n\n".join(part.strip() for part in parts if part)


def _fragment(name: str, **values: object) -> str:
    text = resources.files(__package__).joinpath("wgsl", f"{name}.wgsl").read_text("utf-8")
    return Template(text).substitute(
        values, INVOCATIONS=INVOCATIONS, MAX_LOOPS=MAX_LOOPS, SHAPE_BYTES=4 * SHAPE_WORDS, TILE_WORDS=TILE_WORDS
    )


def _convert_quad(conversion: Conversion | None) -> str:
    lanes = ", ".join(f"convert(quad.{lane}, at.{lane})" for lane in "xyzw")
    converted = f"vec4({lanes})" if conversion else "quad"
    return f"fn convert_quad(quad: vec4u, at: vec4i) -> vec4u {{\n    return {converted};\n}}"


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
    binding = f"@group(0) @binding({DESTINATION}) var<storage, read_write> destination"
    if shares_quads:
        element, helper = ("Quad", _QUAD_STRUCT) if unit == 4 else ("atomic<u32>", _STORE_BITS)
        return _paragraphs([f"{binding}: array<{element}>;", helper, f"{_STORE}{_SHARED_STORES[unit]}\n}}"])
    padded = "select(vec4u(), values, written)"
    return f"""
{binding}: array<{_QUAD_TYPES[unit]}>;

{_STORE}
    destination[address.x >> 2] = {f"pack({padded})" if unit < 4 else padded};
}}"""


def _texture_store(unit: int, shares_quads: bool) -> str:
    access, others = ("read_write", "textureLoad(destination, at)") if shares_quads else ("write", "vec4u()")
    return f"""
@group(0) @binding({DESTINATION}) var destination: texture_storage_3d<{TEXEL_FORMATS[unit]}, {access}>;

{_STORE}
    let at = texel(address, copy.destination_packed_dim);
    textureStore(destination, at, select({others}, values, written));
}}"""


# --- Casts as WGSL. Each goes through the bits of a float32, which holds every value of the other types.

DECODERS = {
    "uint8": """
fn from_uint8(bits: u32) -> u32 {
    return bitcast<u32>(f32(bits));
}""",
    "float16": """
fn from_float16(bits: u32) -> u32 {
    let magnitude = bits & 0x7fff;
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    let finite = select((magnitude << 13) + (112u << 23), subnormal, magnitude < 0x400);
    return ((bits & 0x8000) << 16) | select(finite, (magnitude << 13) | INFINITY, magnitude >= 0x7c00);
}""",
    "bfloat16": """
fn from_bfloat16(bits: u32) -> u32 {
    return bits << 16;
}""",
    "float32": "",
}

ENCODERS = {
    "uint8": """
// Truncates and clamps. NaN becomes zero.
fn to_uint8(bits: u32) -> u32 {
    let whole = significand(bits) >> (150 - clamp(exponent(bits), 126, 135));
    return select(min(whole, 255), 0u, bits > INFINITY);
}""",
    "float16": """
fn to_float16(bits: u32) -> u32 {
    let magnitude = bits & ~SIGN;
    let normal = min(round_off(magnitude - (112u << 23), 13), 0x7c00);
    let subnormal = round_off(significand(bits), 126 - clamp(exponent(bits), 101, 112));
    let number = select(normal, subnormal, magnitude < (113u << 23));
    return ((bits & SIGN) >> 16) | select(number, ((magnitude >> 13) & 0x3ff) | 0x7e00, magnitude > INFINITY);
}""",
    "bfloat16": """
fn to_bfloat16(bits: u32) -> u32 {
    return select(round_off(bits, 16), (bits >> 16) | 0x40, (bits & ~SIGN) > INFINITY);
}""",
    "float32": "",
}

_ROUNDED_UINT8 = """
// Rounds to nearest even and clamps. NaN becomes zero.
fn to_uint8(bits: u32) -> u32 {
    let whole = round_off(significand(bits), 150 - clamp(exponent(bits), 125, 135));
    return select(min(whole, 255), 0u, bits > INFINITY);
}"""


def require_supported(conversion: Conversion | None) -> None:
    if conversion and not all(dtype.isnative and dtype.name in DECODERS for dtype in conversion[:2]):
        raise TypeError(
            f"cannot cast {conversion} on Vulkan: casts there run between uint8, float16, bfloat16 and float32, "
            "in the machine's byte order"
        )


def conversion_code(conversion: Conversion) -> list[str]:
    """The function `convert`, and those of this module that it calls."""
    source, destination = conversion.source.name, conversion.destination.name
    value = f"from_{source}(bits)" if DECODERS[source] else "bits"
    if conversion.affine:
        value = f"scale_and_bias({value}, index)"
    if ENCODERS[destination]:
        value = f"to_{destination}({value})"
    convert = f"fn convert(bits: u32, index: i32) -> u32 {{\n    return {value};\n}}"
    encoder = _ROUNDED_UINT8 if conversion.affine and destination == "uint8" else ENCODERS[destination]
    return [DECODERS[source], encoder, convert]
