"""The public surface of whichever restride is imported, as JSON. It uses only what the released version has too."""

import enum
import importlib
import inspect
import re
import tempfile
from pathlib import Path

import numpy as np
import typer

import restride
from restride.cli import app

MODULES = "restride", "restride.layout", "restride.torch", "restride.vulkan"


def _kernel():
    example = restride.from_dlpack(np.empty((2, 3), np.float32)).mark_layout_dynamic()
    return restride.compile(restride.select_copy, example, 0, 1)


# A class does not show the attributes that its instances get, and some results have no public class.
INSTANCES = {
    "Layout": lambda: restride.Layout((2, 3)),
    "Tensor": lambda: restride.from_dlpack(np.empty(3)),
    "Kernel": _kernel,
    "explain": lambda: restride.explain(np.empty(3)),
    "cache_info": restride.cache_info,
    "vulkan.Tensor": lambda: importlib.import_module("restride.vulkan").upload(np.zeros(3, np.float32)),
}


def attributes(instance):
    return [name for name in dir(instance) if not name.startswith("_")]


def names():
    """Each public name, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = None if inspect.isclass(value) else parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                found[f"{path}.{member}"] = parameters(getattr(value, member))
    return found


def _members(cls):
    own = {
        name: value for base in cls.__mro__[::-1] if "restride" in base.__module__ for name, value in vars(base).items()
    }
    return sorted(
        name
        for name, value in own.items()
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(value))
    )


def parameters(function):
    """Each is "KIND name" or "KIND name=default"."""
    if not callable(function):
        return None
    return [
        f"{parameter.kind.name} {name}" + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def commands(command=None, path="restride"):
    """For each command, its flags by their spelling and its arguments by their position."""
    command, own = command or typer.main.get_command(app), {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        default = getattr(parameter.default, "value", parameter.default)
        traits = ["required" if parameter.required else f"default {default!r}"]
        traits += ["repeatable"] * parameter.multiple + ["no value"] * getattr(parameter, "is_flag", False)
        if isinstance(parameter.default, enum.Enum):
            traits += [f"takes {choice.value}" for choice in type(parameter.default)]
        is_flag = parameter not in arguments
        for key in parameter.opts + parameter.secondary_opts if is_flag else [f"argument {arguments.index(parameter)}"]:
            own[key] = traits
    found = {path: own}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{path} {name}")
    return found


def header(target):
    """The prototypes and the macros of an exported kernel."""
    with tempfile.TemporaryDirectory() as folder:
        _kernel().export(folder, name="take_row", target=target)
        text = re.sub(r"/\*.*?\*/|//[^\n]*", "", Path(folder, "take_row.h").read_text(), flags=re.DOTALL)
    # The stack that a call takes depends on the generated code.
    text = re.sub(r"(_STACK_BYTES) .*", r"\1", text)
    return [" ".join(line.split()) for line in re.findall(r"^#define .*|^int [^;]*;", text, re.MULTILINE)]


def describe():
    return {
        "names": names(),
        "attributes": {name: attributes(make()) for name, make in INSTANCES.items()},
        "commands": commands(),
        "headers": {target: header(target) for target in ("c", "thumbv7em-none-eabi")},
    }
