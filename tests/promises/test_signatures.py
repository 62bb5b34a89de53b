"""Every call, command line and C program that fitted the released version's signatures fits today's."""

import pytest
from promises import surface
from promises.released import RELEASED

import restride.vulkan

from support.tools import require

_POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def _parsed(parameters):
    """From each name to its position, kind and default. A required parameter has the default ""."""
    parts = (parameter.partition("=") for parameter in parameters)
    return {head.split()[1]: (at, head.split()[0], default) for at, (head, _, default) in enumerate(parts)}


def breaks(released, today):
    """The ways in which a call that fits the parameters `released` could fail or change its meaning."""
    released, today, found = _parsed(released), _parsed(today), []
    for name, (position, kind, default) in released.items():
        if name not in today:
            found.append(f"{name} is gone")
            continue
        new_position, new_kind, new_default = today[name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in _POSITIONAL and new_position != position):
            found.append(f"{name} has moved")
        if default and new_default != default:
            found.append(f"{name} has another default")
    takes_any_keyword = any(kind == "VAR_KEYWORD" for _, kind, _ in released.values())
    for name, (_, kind, default) in today.items():
        if name not in released and not kind.startswith("VAR") and (takes_any_keyword or not default):
            found.append(f"{name} takes a keyword that was free" if default else f"{name} is new and required")
    return found


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a: None, ["b is gone"]),
        (lambda a, c=2, b=1: None, ["b has moved"]),
        (lambda a, *, b=1: None, ["b has moved"]),
        (lambda a, /, b=1: None, ["a has moved"]),
        (lambda a, b=2: None, ["b has another default"]),
        (lambda a, b=1, *, c: None, ["c is new and required"]),
    ],
)
def test_a_break_is_seen(today, expected):
    assert breaks(surface.parameters(lambda a, b=1: None), surface.parameters(today)) == expected


def test_functions_classes_and_methods():
    today = surface.names()
    found = {
        name: breaks(parameters or [], today[name] or []) if name in today else ["it is gone"]
        for name, parameters in RELEASED["names"].items()
    }
    assert {name: problems for name, problems in found.items() if problems} == {}


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_attributes(name):
    if name.startswith("vulkan"):
        require(restride.vulkan.adapter_names(), "needs wgpu and a Vulkan driver")
    assert set(RELEASED["attributes"][name]) - set(surface.attributes(surface.INSTANCES[name]())) == set()


def test_commands_and_flags():
    today, found = surface.commands(), []
    for command, released in RELEASED["commands"].items():
        flags = today[command]
        for flag, traits in released.items():
            lost = set(traits) - {"required", *flags.get(flag, ())}
            found += [f"{command} {flag} has lost: {trait}" for trait in sorted(lost)]
        required = [flag for flag, traits in flags.items() if "required" in traits]
        found += [f"{command} now needs {flag}" for flag in required if "required" not in released.get(flag, ())]
    assert found == []


@pytest.mark.parametrize("target", RELEASED["headers"])
def test_the_prototypes_and_macros_of_an_exported_kernel(target):
    assert set(RELEASED["headers"][target]) - set(surface.header(target)) == set()
