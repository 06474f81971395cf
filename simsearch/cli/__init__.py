"""The `simsearch` command. Modules that declare commands import nothing heavy, so that `--help` is quick."""

from simsearch.cli.app import main

__all__ = ["main"]
