"""Building exported code into a program for each machine, and calling it there.

The program reads a piece of memory and four pointers into it, calls one function, and writes back its status, the stack
that it took and the memory. That memory lies between pages that fault.
"""

import os
import string
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from restride.export.render_llvm import find_target
from restride.jit import compiler

from support.tools import tool

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
ARENA = 1 << 22
_SIZES = {"PAGE": 1 << 16, "ARENA": ARENA, "STACK": 4096, "PAINT": 0x5A}
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# llvmlite has no assembler for other machines, so system_call(first, second, third, number) is given as words.
_AARCH64 = 0xAA0303E8, 0xD4000001, 0xD65F03C0  # mov x8, x3; svc 0; ret
_ARM = 0xE1A0C007, 0xE1A07003, 0xEF000000, 0xE1A0700C, 0xE12FFF1E  # mov ip, r7; mov r7, r3; svc 0; mov r7, ip; bx lr
_RISCV = 0x00068893, 0x00000073, 0x00008067  # mv a7, a3; ecall; ret
_X86 = 0x050FC889, 0xC3  # mov eax, ecx; syscall; ret
# The emulator, that code, and the numbers of read, write, mprotect and exit.
_LINUX = {
    "aarch64": ("qemu-aarch64", _AARCH64, (63, 64, 226, 93)),
    "armv7": ("qemu-arm", _ARM, (3, 4, 125, 1)),
    "thumbv7em": ("qemu-arm", _ARM, (3, 4, 125, 1)),
    "riscv32": ("qemu-riscv32", _RISCV, (63, 64, 226, 93)),
    "riscv64": ("qemu-riscv64", _RISCV, (63, 64, 226, 93)),
    "x86_64": ("qemu-x86_64", _X86, (0, 1, 10, 60)),
}
OBJECT_TARGETS = tuple(_LINUX)
# "strict" is the host too, with the code for a core that needs aligned words. UBSan then checks that they are.
_HOST_FLAGS = {"host": [], "strict": ["-DRESTRIDE_ALIGNED_ONLY"], "ssse3": ["-mssse3"]}
MACHINES = ("host", "strict", "xtensa", *OBJECT_TARGETS)


def run(program, *arguments):
    done = subprocess.run([tool(program), *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr[:3000]
    return done.stdout


class Buffer(NamedTuple):
    """Bytes, with a pointer `origin` into them. They begin `slack` bytes off alignment, or the arena's edge."""

    data: bytes
    origin: int = 0
    slack: int = 0


def integers(values):
    return None if values is None else Buffer(np.array(values, np.int32).tobytes())


class Reply(NamedTuple):
    status: int
    stack: int
    written: bytes


class Runner:
    def __init__(self, process):
        self._process = process

    def call(self, function, buffers, at_end=False):
        """The first buffer lies against a guard page. Only the second may change. An integer points into the first."""
        places, used = [], 0
        for buffer in [*buffers, None, None][:4]:
            if not isinstance(buffer, Buffer):
                places.append((-1 if buffer is None else places[0][0] + buffer, 0, 0))
                continue
            size = len(buffer.data)
            low = ARENA - used - buffer.slack - size if at_end else used + buffer.slack
            places.append((low + buffer.origin, low, size))
            used += (size + buffer.slack) // 64 * 64 + 128
        start, memory = ARENA - used if at_end else 0, bytearray(b"\xa5" * used)
        for buffer, (_, low, size) in zip(buffers, places):
            if size:
                memory[low - start : low - start + size] = buffer.data

        self._process.stdin.write(struct.pack("<15i", function, start, used, *np.ravel(places)) + memory)
        self._process.stdin.flush()
        reply = self._process.stdout.read(8 + used)
        assert len(reply) == 8 + used, f"{self._process.stderr.read().decode()}ended with {self._process.wait()}"
        _, low, size = places[1]
        output = slice(low - start, low - start + size)
        memory[output] = written = reply[8:][output]
        untouched = reply[8:] == memory
        assert untouched, "it wrote outside its result"
        return Reply(*struct.unpack_from("<2i", reply), written)


@contextmanager
def _started(*command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}, **pipes) as process:
        try:
            yield Runner(process)
        finally:
            process.kill()


def start_c(machine, folder, names):
    """Function 2n is the copy of `names[n]`, and 2n + 1 its out_shape."""
    lines = [f"#define {name} {value}" for name, value in _SIZES.items()]
    lines += [f'#include "{name}.c"' for name in names]
    lines += [
        "static const struct {",
        "    int (*copy)(const void *, void *, const int32_t *, const int32_t *);",
        "    int (*out_shape)(const int32_t *, int32_t *);",
        f"}} volatile functions[] = {{{', '.join(f'{{{name}, {name}_out_shape}}' for name in names)}}};",
    ]
    (folder / "kernels.h").write_text("\n".join(lines) + "\n")
    program = folder / machine
    common = ["-std=c99", "-pedantic", *WARNINGS, "-I", folder, HERE / "runner.c", "-o", program]
    if machine == "xtensa":
        run("xtensa-lx106-elf-gcc", "-O2", "-ffreestanding", "-nostdlib", "-static", *common)
        return _started(tool("qemu-xtensa"), "-cpu", "lx106", program)
    run("gcc", "-O0", *_SANITIZERS, *_HOST_FLAGS[machine], *common)
    return _started(program)


def start_objects(target, folder, objects, functions):
    """Nothing but `objects` is linked in, so any symbol that they lack is an error."""
    (emulator, words, numbers), found = _LINUX[target.partition("-")[0]], find_target(target, None)
    text = string.Template((HERE / "runner.ll").read_text()).substitute(
        _SIZES,
        MEMORY=ARENA + 2 * _SIZES["PAGE"],
        WORD=f"i{8 * found.family.pointer_bytes}",
        SYSTEM_CALL=f"[{len(words)} x i32] [{', '.join(f'i32 {word}' for word in words)}]",
        **dict(zip(("READ", "WRITE", "PROTECT", "EXIT"), numbers)),
    )
    text += "".join(f"declare i32 @{name}()\n" for name in functions)
    text += f"@functions = internal constant [{len(functions)} x ptr] [{', '.join(f'ptr @{f}' for f in functions)}]\n"
    (folder / "runner.o").write_bytes(compiler.object_code(text, found.llvm))
    run("ld.lld", "-static", "--fatal-warnings", folder / "runner.o", *objects, "-o", folder / target)
    return _started(tool(emulator), folder / target)


def start(machine, folder, kernels):
    """Export `kernels` as kernel0, kernel1 and so on, and run them. Any object target's name is a machine too."""
    names, in_c = [f"kernel{index}" for index in range(len(kernels))], machine in (*_HOST_FLAGS, "xtensa", "neon")
    target = "c" if in_c else machine
    code = [kernel.export(folder, name, target)[0] for kernel, name in zip(kernels, names)]
    if machine == "neon":
        for source in code:
            flags = "--target=aarch64-none-elf", "-std=c99", "-pedantic", "-O2", "-ffreestanding", *WARNINGS
            run("clang", *flags, "-c", source, "-o", source.with_suffix(".o"))
        target, code = "aarch64", [source.with_suffix(".o") for source in code]
    elif in_c:
        return start_c(machine, folder, names)
    return start_objects(target, folder, code, [name + suffix for name in names for suffix in ("", "_out_shape")])
