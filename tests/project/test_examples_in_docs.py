"""Every Python example in the README, the docs and the docstrings runs, and prints what it shows."""

import doctest
import re

import numpy as np
import pytest

import restride
import restride.vulkan

from support.cases import ROOT
from support.configure import configured
from support.tools import require

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = sorted(path for path in ROOT.glob("src/**/*.py") if ">>> " in path.read_text())


@pytest.mark.parametrize("path", [*PAGES, *SOURCES], ids=lambda path: str(path.relative_to(ROOT)))
def test_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    text = path.read_text()
    assert not re.search(r"^\s*```(py|python)\s*$", text, re.MULTILINE), "write examples as pycon, so that they run"
    if "import restride.vulkan" in text:
        require(restride.vulkan.adapter_names(), "needs wgpu and a Vulkan driver")
    # A closing fence or quote would read as part of the last example's output.
    text = re.sub(r'^\s*(```|""")\s*$', "", text, flags=re.MULTILINE)
    examples = doctest.DocTestParser().get_doctest(text, {"np": np, "restride": restride}, path.name, str(path), 0)
    with configured():
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in restride.__all__ if not re.search(rf"`(restride\.)?{name}\b", page)] == []
