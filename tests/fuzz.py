"""Coverage-guided fuzzing, outside CI: `python -m tests.fuzz READER [-max_total_time=600]`.

It needs atheris. Any exception is a fault, since bad input must end up in an audit's errors. The
input that raised it is saved as `crash-…`, and belongs in tests/journal/test_fuzz_finds.py.

READER is journal, slice, ledger, langgraph (the recorder's record), temporal or otlp.
"""

import gzip
import json
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["specaudit"]):
    import specaudit
    from specaudit import adapters, ledger, report  # noqa: F401
    from specaudit.config import load_config
    from specaudit.plan.repairs import Planner
    from specaudit.report.layout import Layout

    list(map(adapters.load, adapters.FORMATS))

from tests.support import CASES, ROOT, SAMPLES

DATA = ROOT / "tests" / "adapters" / "data"
PAYMENTS = SAMPLES / "payments"
ODD_VALUES = [None, True, 0, -1, 1.5, 2**70, 1e308, "", "x", "/", "0", "{", "[]", [], {}, [[]], [1]]


def compact(path):
    return json.dumps(json.loads(path.read_text())).encode()


def seeds(reader):
    """Valid inputs. One line of a Temporal input stands for one file."""
    if reader == "journal":
        return [path.read_bytes() for path in CASES.glob("*.jsonl")]
    if reader == "slice":
        lines = (SAMPLES / "order-fulfilment.jsonl").read_bytes().splitlines(keepends=True)
        return [b"".join(lines[:12] + lines[n : n + 40]) for n in range(20, 1400, 90)]
    if reader == "ledger":
        from tests.ledger.test_export import SAVED

        return [text if isinstance(text, bytes) else text.encode() for text in SAVED.values()]
    if reader == "langgraph":
        return [path.read_bytes() for path in ROOT.glob("tests/**/*-[12].jsonl")] + [
            (ROOT / "tests" / "recorder" / "forked_record.jsonl").read_bytes()
        ]
    if reader == "otlp":
        traces = map(
            gzip.decompress, map(Path.read_bytes, ROOT.glob("tests/records/*/*/spans*.gz"))
        )
        return [trace for trace in traces if len(trace) < 40_000]
    if reader == "temporal":
        return [b"\n".join(map(compact, sorted((DATA / reader).glob("*.json"))))]
    raise SystemExit(__doc__)


def mutate(data, max_size, seed):
    """Changes a value or a line of the JSON, since changed bytes seldom get past the parser."""
    rng = random.Random(seed)
    try:
        lines = [json.loads(line) for line in data.splitlines()]
    except (ValueError, RecursionError):
        lines = []
    if not lines or rng.random() < 0.15:
        return atheris.Mutate(data, max_size)
    places = list(_places(lines))
    for _ in range(rng.randint(1, 3)):
        holder, name = rng.choice(places)
        namesakes = [(h, n) for h, n in places if n == name] if rng.random() < 0.8 else places
        other, other_name = rng.choice(namesakes)
        try:
            move = rng.random()
            if move < 0.2:
                del holder[name]
            else:
                value = rng.choice(ODD_VALUES) if move < 0.5 else other[other_name]
                holder[name] = json.loads(json.dumps(value))
        except LookupError:
            continue  # an earlier change removed it
    return "\n".join(map(json.dumps, lines)).encode()[:max_size]


def _places(value):
    names = value if isinstance(value, dict) else range(len(value))
    for name in names:
        yield value, name
        if isinstance(value[name], (dict, list)):
            yield from _places(value[name])


def main(reader, *flags):
    policy = PAYMENTS / "specaudit.toml" if reader == "ledger" else DATA / f"{reader}.toml"
    config = load_config(policy) if policy.exists() else specaudit.Config()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, content in enumerate(seeds(reader)):
            (corpus / str(number)).write_bytes(content)

        def audit(data):
            parts = data.split(b"\n")[:9] if reader == "temporal" else [data]
            paths = [Path(scratch, f"{number}.json") for number in range(len(parts))]
            for path, part in zip(paths, parts, strict=True):
                path.write_bytes(part)
            if reader == "ledger":
                try:
                    ledgers = {"charge": paths[0]}
                    result = specaudit.audit(
                        PAYMENTS / "checkout.jsonl", config=config, ledgers=ledgers
                    )
                except specaudit.UsageError:
                    return  # a bad export is refused with its cause
            else:
                options = {"live": 2} if reader == "slice" else {"source_format": reader}
                result = specaudit.audit(paths, config=config, any_winner=True, **options)
            for name in ("text", "json", "html"):
                "".join(report.render(name, result, Layout())).encode()
            for history, graph in result.audited:
                Planner(graph, history.locate).repairs()
                for unit in list(graph.units)[:1] if reader == "journal" else ():
                    with suppress(specaudit.UsageError):
                        specaudit.trace_steps(paths, unit=unit)
                        specaudit.compare_winners(paths, unit)

        arguments = [sys.argv[0], str(corpus), "-max_len=100000", "-len_control=0", *flags]
        atheris.Setup(arguments, audit, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
