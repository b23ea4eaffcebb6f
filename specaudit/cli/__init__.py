"""Options in, exit status out."""

from specaudit.cli.app import main

__all__ = ["main"]
