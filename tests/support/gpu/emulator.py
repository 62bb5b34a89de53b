"""Runs the very IR that becomes PTX, on the host. Only the GPU's intrinsics are replaced, and checks put in."""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from restride.jit import compiler
from restride.jit.target import host_target

from support.tools import tool

_INTRINSICS = {
    "read.ptx.sreg.tid.x": "thread_index",
    "read.ptx.sreg.ctaid.x": "block_index",
    "read.ptx.sreg.nctaid.x": "block_count",
    "read.ptx.sreg.globaltimer": "nanoseconds",
    "prmt": "permute_bytes",
    "nanosleep": "doze",
    "barrier0": "barrier",
    "ff2bf16x2.rn": "to_bfloat16_pair",
    "ff.to.e4m3x2.rn": "to_e4m3_pair",
    "ff.to.e5m2x2.rn": "to_e5m2_pair",
}
_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<element>i\d+|float|double|ptr addrspace\(1\))>?"
_POINTER = r"ptr(?: addrspace\((?P<space>\d)\))? (?P<pointer>[%@][\w.]+)(?: acquire| release)?, align (?P<align>\d+)"
_ACCESS = re.compile(rf"  (?:\S+ = load|(?P<store>store))(?: atomic)? {_TYPE}(?(store) .*), {_POINTER}")
_SHARED = re.compile(r"@(\w+) = internal addrspace\(3\) global \[(\d+) x i8\].*")
# A GPU gives its own NaN, with every bit but the sign set, for any NaN that it computes or converts.
_MAKES_NAN = re.compile(
    r"  (?P<name>%\S+) = (?:f(?:add|sub|mul|div) (?P<same><\d+ x float>|float) .*|fp(?:ext|trunc) .* to (?P<other>.*))"
)
_NANS = {"half": "0xH7FFF", "float": "0x7FFFFFFFE0000000", "double": "0x7FFFFFFFFFFFFFFF"}
_SPACES = {"1": 0, "3": 1, None: 2}
# Shared arrays that hold the data, as opposed to small tables of offsets.
_WITHOUT_CONFLICTS = ("cells", "slots")


class KernelFault(AssertionError):
    pass


class Traffic(NamedTuple):
    bank_conflicts: int
    narrow_bytes: int
    vector_bytes: int
    # What warps asked for, in whole 32-byte sectors.
    loaded_sector_bytes: int
    stored_sector_bytes: int


@functools.cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "runtime.so"), Path(__file__).with_name("runtime.c")
        subprocess.run([tool("cc"), "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


def _with_the_gpus_nan(line):
    if not (found := _MAKES_NAN.fullmatch(line)):
        return line
    name, type = found["name"], found["same"] or found["other"]
    lanes, element = re.fullmatch(r"(<\d+ x )?(\w+)>?", type).groups()
    mask, nan = (f"{lanes}i1>", f"splat ({element} {_NANS[element]})") if lanes else ("i1", _NANS[element])
    return f"""{line.replace(name, f"{name}.host", 1)}
        {name}.is_number = fcmp ord {type} {name}.host, {name}.host
        {name} = select {mask} {name}.is_number, {type} {name}.host, {type} {nan}"""


def _for_host(ir):
    lines, arrays, bases, used, sites = [], {}, {}, 0, itertools.count(1)
    for line in ir.splitlines():
        if array := _SHARED.fullmatch(line):
            # Unwritten memory lies between the arrays, so that running off the end of one is noticed.
            arrays[array[1]], used = used, used + int(array[2]) + 128
            continue
        if step := re.match(r"  (\S+) = getelementptr i8, ptr addrspace\(3\) ([%@]\w+)", line):
            bases[step[1]] = bases.get(step[2], step[2][1:])
        access = _ACCESS.fullmatch(line)
        assert access or not re.search(r"\b(load|store) .*addrspace", line), line
        if access and not access["pointer"].startswith("%slot"):
            bits = {"float": 32, "double": 64, "ptr addrspace(1)": 64}.get(access["element"])
            size = int(access["lanes"] or 1) * (bits or int(access["element"][1:])) // 8
            assert int(access["align"]) >= size, f"LLVM would split this access: {line}"
            site, space = next(sites), access["space"]
            judged = site if space == "1" or bases.get(access["pointer"]) in _WITHOUT_CONFLICTS else 0
            facts = ", ".join(
                f"i32 {fact}" for fact in (size, size, int(bool(access["store"])), _SPACES[space], judged)
            )
            lines.append(f"  call void @touch(ptr {access['pointer']}, {facts})")
        line = _with_the_gpus_nan(line)
        lines.append(line.replace("call void @llvm.nvvm.barrier0()", f"call void @barrier(i32 {next(sites)})"))

    text = re.sub(r" addrspace\(\d\)|ptx_kernel| byval\(.*?\) align 8", "", "\n".join(lines))
    text = text.replace("<2 x bfloat>", "i32").replace("@llvm.nvvm.barrier0()", "@barrier(i32)")
    text = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda match: f"@{_INTRINSICS[match[1]]}", text)
    for array, offset in arrays.items():
        text = re.sub(rf"@{array}\b", f"getelementptr (i8, ptr @shared_memory, i64 {offset})", text)
    name, parameters = re.search(r"define +void @(\w+)\((.*)\)", text).groups()
    count = parameters.count("ptr")
    unpack = "".join(
        f"%at{index} = getelementptr ptr, ptr %all, i64 {index}\n%p{index} = load ptr, ptr %at{index}\n"
        for index in range(count)
    )
    arguments = ", ".join(["ptr %source", "ptr %destination", *(f"ptr %p{index}" for index in range(2, count))])
    return f"""{text}
        @shared_memory = external global i8
        declare void @touch(ptr, i32, i32, i32, i32, i32)
        define void @enter(ptr %all) {{
            {unpack}
            %source = load ptr, ptr %p0
            %destination = load ptr, ptr %p1
            call void @{name}({arguments})
            ret void
        }}"""


@functools.cache
def load(ir):
    names = (*_INTRINSICS.values(), "touch", "shared_memory")
    imports = {name: ctypes.addressof(ctypes.c_char.in_dll(runtime(), name)) for name in names}
    return compiler.load(_for_host(ir), host_target("host"), "enter", imports)


def run(ir, blocks, parameters, regions):
    """`parameters` are each one's bytes, and `regions` the (start, stop, writable) that the kernel may touch."""
    library, buffers = runtime(), [ctypes.create_string_buffer(data, max(len(data), 32)) for data in parameters]
    addresses = [ctypes.addressof(buffer) for buffer in buffers]
    regions = [*regions, *((address, address + len(data), False) for address, data in zip(addresses, parameters))]
    (ctypes.c_uint64 * (3 * 1024)).in_dll(library, "regions")[: 3 * len(regions)] = [*itertools.chain(*regions)]
    ctypes.c_int64.in_dll(library, "region_count").value = len(regions)
    counters = [ctypes.c_int64.in_dll(library, name) for name in Traffic._fields]
    for counter in counters:
        counter.value = 0
    library.run_grid(ctypes.c_void_p(load(ir)), (ctypes.c_void_p * len(addresses))(*addresses), blocks)
    if fault := (ctypes.c_char * 256).in_dll(library, "fault").value:
        raise KernelFault(fault.decode())
    return Traffic(*(counter.value for counter in counters))
