"""The lower bounds in pyproject.toml. Run as a program, it prints them as pins for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def pins():
    """For everything that a user may install: to build, to run, and for each extra.

    torch is left out, because PyPI's builds bring gigabytes of CUDA. CONTRIBUTING.md says how to test its bound.
    So is executorch, whose bound is what all the tests run on.
    """
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    project = pyproject["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    for requirement in map(Requirement, [*pyproject["build-system"]["requires"], *project["dependencies"], *extras]):
        if not any(clause.operator == ">=" for clause in requirement.specifier):
            raise ValueError(f"{requirement} has no lower bound: expected one such as >=1.2")
        if requirement.name not in ("torch", "executorch"):
            yield Requirement(str(requirement).replace(">=", "==", 1))


if __name__ == "__main__":
    print(*pins(), sep="\n")
