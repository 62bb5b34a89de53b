"""Runs that are too long for CI: `PYTHONPATH=tests python -m stress --help`."""

import faulthandler

import torch
import typer

from stress.caches import cache, shapes
from stress.gguf_mutations import gguf
from stress.leaks import leaks
from stress.mutations import checkpoints, programs
from stress.operations import large, operations
from stress.parsers import parsers
from stress.torch_mutations import pickles

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (operations, large, parsers, checkpoints, gguf, pickles, programs, shapes, leaks, cache):
    app.command()(command)

if __name__ == "__main__":
    faulthandler.enable()
    # The references are tiny, and torch's idle threads would spin on the cores that the copies need.
    torch.set_num_threads(1)
    app()
