"""Writes released.json from git: `python tests/promises/record.py`. It needs the full history and a Vulkan driver."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "6c3ba3b"
HERE = Path(__file__).resolve().parent
# It starts processes, which takes too long for CI.
_SLOW_PROGRAM = "examples/tensor_parallel.py"
_DESCRIBE = "import json, surface; print(json.dumps(surface.describe()))"


def _blocks(path, language):
    """The lines of a page's code blocks in one language, with an empty line after each block."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)
    return [line for block in blocks for line in (*block.strip().splitlines(), "")]


def _docstring_examples(path):
    examples = re.findall(r'^ *>>> .*?(?=\n\n|\n *""")', path.read_text(), re.DOTALL | re.MULTILINE)
    return [line for example in examples for line in (*example.splitlines(), "")]


def _examples(root):
    def by_file(paths, read):
        return {path.relative_to(root).as_posix(): lines for path in sorted(paths) if (lines := read(path))}

    pages = [root / "README.md", *root.glob("docs/*.md")]
    return {
        **{
            name: by_file(pages, lambda path, name=name: _blocks(path, name))
            for name in ("pycon", "console", "sh", "c")
        },
        "docstrings": by_file(root.glob("src/**/*.py"), _docstring_examples),
        "programs": by_file(
            set(root.glob("examples/*.py")) - {root / _SLOW_PROGRAM}, lambda path: path.read_text().splitlines()
        ),
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parents[1])
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        paths = {"PYTHONPATH": os.pathsep.join([f"{folder}/src", str(HERE)]), "RESTRIDE_CACHE_DIR": f"{folder}/cache"}
        surface = json.loads(subprocess.check_output([sys.executable, "-c", _DESCRIBE], env=os.environ | paths))
        snapshot = {"release": RELEASE, **surface, **_examples(Path(folder))}
    (HERE / "released.json").write_text(json.dumps(snapshot, indent=1) + "\n")


if __name__ == "__main__":
    main()
