"""`restride info`."""

import platform
from importlib.metadata import version

import typer

import restride
from restride.cli.errors import one_line_errors
from restride.jit.cache import cache_folder
from restride.plan.plan import format_decisions


def facts() -> dict[str, str]:
    # Imported here, so that the other commands start without LLVM.
    import llvmlite.binding as llvm

    from restride.jit.target import host_target

    return {
        "restride": restride.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "numpy": version("numpy"),
        "llvmlite": f"{version('llvmlite')} (LLVM {'.'.join(map(str, llvm.llvm_version_info))})",
        "cpu": str(host_target()),
        "threads": str(restride.get_num_threads()),
    }


def info() -> None:
    """Show the versions, the CPU that kernels are generated for, the Vulkan adapters and the cache folder."""
    from restride.vulkan import adapter_names

    with one_line_errors():
        adapters = dict(line.split(" ", 1) for line in adapter_names()) or {"vulkan": "no adapter"}
        typer.echo(format_decisions({**facts(), **adapters, "cache": str(cache_folder())}))
