"""The macros and types that exported C begins with."""

from restride.export.lanes import VECTOR_BYTES, network_steps
from restride.export.terms import LOOP_FIELDS

PRELUDE = f"""\
#ifndef RESTRIDE_PRELUDE
#define RESTRIDE_PRELUDE

/* Words are moved at any address where the core allows it. Define RESTRIDE_ALIGNED_ONLY to forbid that. */
#if !defined(RESTRIDE_ALIGNED_ONLY) && defined(__GNUC__) && \\
    (defined(__x86_64__) || defined(__i386__) || defined(__ARM_FEATURE_UNALIGNED))
#define RESTRIDE_ANY_ALIGNMENT 1
#define RESTRIDE_ACCESS __attribute__((__may_alias__, __aligned__(1)))
#elif defined(__GNUC__)
#define RESTRIDE_ANY_ALIGNMENT 0
#define RESTRIDE_ACCESS __attribute__((__may_alias__))
#else
#define RESTRIDE_ANY_ALIGNMENT 0
#define RESTRIDE_ACCESS
#endif

/* With constant sizes, GCC warns of overflow in loops for leftovers that it then finds are never entered. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations"
#endif

/* A kernel's loops need all of the registers. */
#ifdef __GNUC__
#define RESTRIDE_NOINLINE __attribute__((__noinline__))
#else
#define RESTRIDE_NOINLINE
#endif

/* Elements are rearranged within words only if this is 1. */
#ifndef RESTRIDE_LITTLE_ENDIAN
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define RESTRIDE_LITTLE_ENDIAN 1
#else
#define RESTRIDE_LITTLE_ENDIAN 0
#endif
#endif

#define ALIGNED(bits, bytes) (RESTRIDE_ANY_ALIGNMENT || ((bits) & ((bytes) - 1)) == 0)
#define LOAD(type, address) (*(const type *)(const void *)(address))
#define STORE(type, address) (*(type *)(void *)(address))

typedef uint16_t RESTRIDE_ACCESS word16;
typedef uint32_t RESTRIDE_ACCESS word32;

/* One loop of a copy. Its strides are in bytes, and in rows of the table of scales and biases. */
struct restride_loop {{
    int32_t {", ".join(LOOP_FIELDS)};
}};

#endif"""


def _vectors_of(bits: int) -> str:
    type = f"vector{bits}_t"
    lines = [f"typedef uint{bits}_t {type} __attribute__((__vector_size__({VECTOR_BYTES}))) RESTRIDE_ACCESS;"]
    lines.append(f"#define RESTRIDE_SPLAT{bits}(value) (__extension__({type}){{0}} + (value))")
    for name, lanes in network_steps(8 * VECTOR_BYTES // bits).items():
        body = f"RESTRIDE_SHUFFLE({type}, a, b, {', '.join(map(str, lanes))})"
        lines.append(f"#define RESTRIDE_{name.upper()}{bits}(a, b) \\\n    {body}")
    return "\n".join(lines)


_VECTOR_TYPES = "\n\n".join(map(_vectors_of, (8, 16, 32, 64)))

VECTOR_PRELUDE = f"""\
#ifndef RESTRIDE_VECTOR_PRELUDE
#define RESTRIDE_VECTOR_PRELUDE

/* GCC and Clang move 16 bytes at a time with SSE2 or NEON. Define RESTRIDE_VECTORS as 0 for plain C99. */
#ifndef RESTRIDE_VECTORS
#if RESTRIDE_ANY_ALIGNMENT && (defined(__SSE2__) || defined(__ARM_NEON)) && (defined(__clang__) || __GNUC__ >= 5)
#define RESTRIDE_VECTORS 1
#else
#define RESTRIDE_VECTORS 0
#endif
#endif

/* Whether one instruction puts the bytes of a vector in any order. */
#if RESTRIDE_VECTORS && (defined(__SSSE3__) || defined(__ARM_NEON))
#define RESTRIDE_BYTE_SHUFFLES 1
#else
#define RESTRIDE_BYTE_SHUFFLES 0
#endif

#if RESTRIDE_VECTORS
typedef uint64_t RESTRIDE_ACCESS word64_t;

#ifdef __clang__
#define RESTRIDE_SHUFFLE(type, left, right, ...) __builtin_shufflevector(left, right, __VA_ARGS__)
#else
#define RESTRIDE_SHUFFLE(type, left, right, ...) __builtin_shuffle(left, right, __extension__(type){{__VA_ARGS__}})
#endif

{_VECTOR_TYPES}

#define RESTRIDE_SWAP_HALVES(type, v, bits) ((type)(v) << (bits) | (type)(v) >> (bits))
#define RESTRIDE_REVERSE64(v) RESTRIDE_SHUFFLE(vector64_t, v, v, 1, 0)
#define RESTRIDE_REVERSE32(v) RESTRIDE_SHUFFLE(vector32_t, (vector32_t)(v), (vector32_t)(v), 3, 2, 1, 0)
#define RESTRIDE_REVERSE16(v) ((vector16_t)RESTRIDE_SWAP_HALVES(vector32_t, RESTRIDE_REVERSE32(v), 16))
#define RESTRIDE_REVERSE8(v) ((vector8_t)RESTRIDE_SWAP_HALVES(vector16_t, RESTRIDE_REVERSE16(v), 8))
#endif

#endif"""
