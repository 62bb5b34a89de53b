"""The `restride` command."""

from restride.cli.app import app

__all__ = ["app"]
