"""The object targets. LLVM ends the process on some names that it does not know, so only these reach it."""

import re
from typing import NamedTuple

from restride.export.job import Machine
from restride.jit.target import Target


class Family(NamedTuple):
    """`systems` are ends of triples, such as "none-eabi". `cpus` maps cores to features. Each has its default first."""

    architecture: str
    systems: tuple[str, ...]
    cpus: dict[str, str]
    pointer_bytes: int
    vector_bytes: int = 0
    any_alignment: bool = True


def _cortex(models: str, features: str) -> dict[str, str]:
    return dict.fromkeys(["generic", *(f"cortex-{model}" for model in models.split())], features)


def _riscv(bits: int, *extensions: str) -> dict[str, str]:
    """A RISC-V core is named by its instruction set, whose floating-point registers also settle the ABI."""
    return {
        f"rv{bits}{name}": " ".join(f"+{letter}" for letter in name.replace("g", "imafd")[1:]) for name in extensions
    }


_ELF = ("none-elf", "elf", "none", "linux-gnu", "linux-musl")
FAMILIES = {
    "aarch64": Family("aarch64", _ELF, _cortex("a35 a53 a55 a57 a72 a73 a76 a78", "+neon"), 8, 16),
    "armv7": Family(
        "armv7a",
        ("none-eabihf", "none-eabi", "linux-gnueabihf", "linux-gnueabi", "linux-musleabihf"),
        _cortex("a5 a7 a8 a9 a15 a17", "+neon"),
        4,
        16,
    ),
    "thumbv7em": Family("thumbv7em", ("none-eabi", "none-eabihf"), {"cortex-m4": "", "cortex-m7": ""}, 4),
    "riscv32": Family("riscv32", _ELF, _riscv(32, "imc", "im", "imac", "imafc", "gc"), 4, any_alignment=False),
    "riscv64": Family("riscv64", _ELF, _riscv(64, "gc", "imac"), 8, any_alignment=False),
    "x86_64": Family("x86_64", _ELF, dict.fromkeys(("x86-64", "x86-64-v2", "x86-64-v3"), ""), 8, 16),
}
_ALIASES = {"arm64": "aarch64", "armv7a": "armv7", "amd64": "x86_64"}


class ObjectTarget(NamedTuple):
    family: Family
    llvm: Target
    name: str

    def machine(self, casts: bool) -> Machine:
        # 32-bit NEON flushes subnormal numbers to zero.
        exact = not casts or self.family.architecture != "armv7a"
        return Machine(self.family.vector_bytes * exact, self.family.any_alignment)


def find_target(target: str, cpu: str | None) -> ObjectTarget:
    first, _, rest = target.strip().lower().replace("x86-64", "x86_64").partition("-")
    name = _ALIASES.get(first, first)
    if name not in FAMILIES:
        raise ValueError(
            f"target={target!r} is unknown: expected 'c', or one of {', '.join(FAMILIES)}, "
            "alone or in a triple such as thumbv7em-none-eabi"
        )
    family = FAMILIES[name]
    system = re.sub("^(unknown|pc)-", "", rest) or family.systems[0]
    if system not in family.systems:
        accepted = ", ".join(f"{name}-{known}" for known in family.systems)
        raise ValueError(f"target={target!r} is unknown: expected one of {name}, {accepted}")
    core = next(iter(family.cpus)) if cpu is None else cpu.strip().lower()
    if core not in family.cpus:
        raise ValueError(f"cpu={cpu!r} is unknown for {name}: expected one of {', '.join(family.cpus)}")
    features = family.cpus[core].split()
    if name == "thumbv7em" and system == "none-eabi":
        features += ["+soft-float", "-fpregs"]  # the core's floating-point unit is optional, and may be off
    elif core == "cortex-m7":
        features += ["-fp64"]  # and so is double precision
    triple = f"{family.architecture}-unknown-{system if '-' in system else 'none-elf'}"
    model = f"generic-{core[:4]}" if name.startswith("riscv") else core
    return ObjectTarget(family, Target(triple, model, frozenset(features)), f"{name}-{system}, {core}")
