"""Writes a simulated journal of a given length."""

import argparse

from tests.simulator.bulk import write_journal


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("out", metavar="OUT.jsonl")
    parser.add_argument("--events", type=int, required=True, metavar="N")
    parser.add_argument("--faulty", action="store_true", help="let a few units do real harm")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    options = parser.parse_args()
    if options.events < 1:
        parser.error("--events must be at least 1")
    with open(options.out, "w", encoding="utf-8") as out:
        write_journal(out, options.events, options.faulty, options.seed)


if __name__ == "__main__":
    main()
