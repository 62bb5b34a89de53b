"""System tools that some tests need. Without one they skip, unless RESTRIDE_REQUIRE_TOOLS is set."""

import os
import shutil

import pytest


def require(found, reason):
    if not found:
        (pytest.fail if os.environ.get("RESTRIDE_REQUIRE_TOOLS") else pytest.skip)(reason)
    return found


def tool(name):
    return require(shutil.which(name), f"{name} is not installed")
