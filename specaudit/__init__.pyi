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
from specaudit.guard import Branch as Branch
from specaudit.guard import BranchLostError as BranchLostError
from specaudit.guard import Debt as Debt
from specaudit.guard import EffectSpec as EffectSpec
from specaudit.guard import JournalError as JournalError
from specaudit.guard import NotAppliedError as NotAppliedError
from specaudit.guard import OutcomeUnknownError as OutcomeUnknownError
from specaudit.guard import OwedError as OwedError
from specaudit.guard import Request as Request
from specaudit.guard import SpeculationError as SpeculationError
from specaudit.guard import SpeculationGuard as SpeculationGuard
from specaudit.guard import SpeculationInvariantError as SpeculationInvariantError
from specaudit.guard import SpeculativeDivergenceError as SpeculativeDivergenceError
from specaudit.guard import Tainted as Tainted
from specaudit.guard import Ticket as Ticket
from specaudit.guard import Unit as Unit
from specaudit.journal.events import EffectClass as EffectClass
from specaudit.journal.writer import JournalWriter as JournalWriter
from specaudit.recorder import record as record

__version__: str
