"""The command line that the examples share."""

import argparse
from pathlib import Path

from specaudit import audit


def choose(description, naive, guarded):
    """The orchestrator that was asked for, and the path of a fresh journal."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=layout)
    modes = parser.add_mutually_exclusive_group(required=True)
    modes.add_argument("--naive", metavar="OUT.jsonl", type=Path, help="only record the run")
    modes.add_argument("--guarded", metavar="OUT.jsonl", type=Path, help="run under the guard")
    options = parser.parse_args()
    path = options.naive or options.guarded
    if path.exists() and path.stat().st_size and (path.is_dir() or audit(path).errors):
        parser.error(f"{path} exists and is not a journal, so it is not replaced")
    if path.is_file():
        path.unlink()
    return naive if options.naive else guarded, path
