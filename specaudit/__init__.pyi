# The public names, one a line. `__init__.py` reads this list too.

from specaudit.auditor import Audit as Audit
from specaudit.auditor import Finding as Finding
from specaudit.auditor import Hidden as Hidden
from specaudit.auditor import ProofLine as ProofLine
from specaudit.auditor import Rederive as Rederive
from specaudit.auditor import Stale as Stale
from specaudit.auditor import Summary as Summary
from specaudit.auditor import audit as audit
from specaudit.config import Config as Config
from specaudit.errors import Problem as Problem
from specaudit.errors import UsageError as UsageError
from specaudit.guard.admit import Ticket as Ticket
from specaudit.guard.api import SpeculationGuard as SpeculationGuard
from specaudit.guard.effects import EffectSpec as EffectSpec
from specaudit.guard.effects import Request as Request
from specaudit.guard.errors import BranchLostError as BranchLostError
from specaudit.guard.errors import Debt as Debt
from specaudit.guard.errors import JournalError as JournalError
from specaudit.guard.errors import NotAppliedError as NotAppliedError
from specaudit.guard.errors import OutcomeUnknownError as OutcomeUnknownError
from specaudit.guard.errors import OwedError as OwedError
from specaudit.guard.errors import SpeculationError as SpeculationError
from specaudit.guard.errors import SpeculationInvariantError as SpeculationInvariantError
from specaudit.guard.errors import SpeculativeDivergenceError as SpeculativeDivergenceError
from specaudit.guard.errors import Tainted as Tainted
from specaudit.guard.handles import Branch as Branch
from specaudit.guard.handles import Unit as Unit
from specaudit.journal.events import EffectClass as EffectClass
from specaudit.journal.writer import JournalWriter as JournalWriter
from specaudit.recorder import record as record
from specaudit.recorder.branches import MarkedUnit as MarkedUnit
from specaudit.recorder.branches import fork as fork

__version__: str
