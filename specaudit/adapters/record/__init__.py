"""Reads the recorder's record of any program, or the database of LangGraph's SQLite checkpointer.

Both are first read as facts (`reading.py`, `checkpointer.py`). `follower.py` walks the facts once,
places each call in a `Frame` (`model.py`), and has each of these answer one question:

- `processes.py`: which process, thread, test or served request acted, and what was out of sight?
- `graphs.py`, `winners.py`: which of a graph's checkpoints and candidates were kept?
- `forks.py`, `files.py`: which marked branches were kept, and which files did they share?
- `wire.py`: what did each request do, and what does that show about the tool that sent it?
- `classes.py`: what class has a call that the policy gives none?
- `verdicts.py`, `rewording.py`, `causes.py`: was a repeat meant, and if not, what caused it?
- `fates.py`: was the work around a call thrown away, or will a resume run it again?
- `state.py`: who answers for each read and write of shared state?
"""

from collections.abc import Sequence

from specaudit.adapters import EMPTY_RECORDING
from specaudit.adapters.common.transcript import Act, Call, Place, Transcript
from specaudit.adapters.recognition import is_sqlite
from specaudit.adapters.record import checkpointer, reading
from specaudit.adapters.record.follower import Follower
from specaudit.adapters.record.model import Facts
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.journal.events import Note
from specaudit.recorder.facts import ForkBlock, Opened, Request, Run, ToolCall, Try

NOTHING_TO_AUDIT = (
    "the record holds no request, no call of a tool, no fork and no use of a Store, "
    "so there is nothing to audit"
)


def transcribe(files: Sequence[str], policy: Policy) -> Transcript:
    """What the program did. Several files are taken in the order in which they begin."""
    transcript = Transcript("langgraph", display_name(files[0]), policy)
    found = [
        (display_name(file), (checkpointer if is_sqlite(file) else reading).facts(file, transcript))
        for file in files
    ]
    found.sort(key=lambda one: (one[1] and one[1][0][1].ts) or 0)
    follower = Follower(transcript, found)
    follower.follow()
    for file, its_facts in found:
        if _ends_in_an_empty_recording(its_facts, transcript):
            transcript.add_blind_spot(EMPTY_RECORDING + file)
    if transcript.problems or any(map(_is_audited, transcript.acts)):
        return transcript
    if is_sqlite(files[0]):
        transcript.report(Problem(transcript.file, None, checkpointer.NOTHING_TO_AUDIT))
    elif follower.would_show_a_call:
        place = Place(found[-1][0], 1, None, "the program")
        transcript.add_line(place, None, Note(text="it ran, and changed nothing"))
    else:
        unseen = "".join(f"; blind spot: {line}" for line in transcript.blind_spots)
        transcript.report(Problem(transcript.file, None, NOTHING_TO_AUDIT + unseen))
    return transcript


def _ends_in_an_empty_recording(found: Facts, transcript: Transcript) -> bool:
    """Whether a record was appended to by a program that called nothing, and resumed nothing."""
    for _, fact in reversed(found):
        match fact:
            case ToolCall() | Request() | ForkBlock() | Run(start=str()):
                return False
            case Try(node=node) if transcript.tool(node).entry.node:
                return False
            case Opened(inherited=False):
                return fact is not found[0][1]
    return False


def _is_audited(act: Act) -> bool:
    if not isinstance(act, Call):
        return True
    return bool(act.tool.is_effect or act.tool.entry.reads or act.tool.entry.writes)
