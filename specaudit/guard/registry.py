"""The effects that may be called now, and what was declared of each at any earlier line."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from specaudit.config import Policy
from specaudit.errors import did_you_mean
from specaudit.graph.declarations import Catalogue, Declaration
from specaudit.graph.describe import undo_fault
from specaudit.guard.effects import EffectSpec
from specaudit.guard.errors import SpeculationInvariantError
from specaudit.guard.log import Log
from specaudit.guard.values import name_of
from specaudit.guard.vault import Vault
from specaudit.journal.events import Register

NO_POLICY = Policy()


class Registry:
    def __init__(self, log: Log, vault: Vault) -> None:
        self._log = log
        self._vault = vault
        self._specs: dict[str, EffectSpec] = {}
        self._catalogue = Catalogue(NO_POLICY)
        self._history: dict[str, list[tuple[int, Register]]] = defaultdict(list)
        self.changed_at = 0  # the position of the latest declaration
        for position, text in vault.declarations():
            line = msgspec.json.decode(text, type=Register)
            self._history[line.effect].append((position, line))
            self.changed_at = position

    def register(self, spec: EffectSpec) -> None:
        line = spec.line()
        if line.effect in self._specs and self._specs[line.effect].line() != line:
            raise SpeculationInvariantError(f"{spec.name} is already registered, in another way")
        self._require_safe_undo(spec)
        if isinstance(spec.compensator, EffectSpec):
            self.register(spec.compensator)
        history = self._history[line.effect]
        if not history or history[-1][1] != line:
            self.remember(self._log.append(spec.line()), line)
        self._catalogue.register(line)
        self._specs[line.effect] = spec

    def remember(self, position: int, line: Register) -> None:
        """Note a line of the journal, unless it is known."""
        history = self._history[line.effect]
        if not history or history[-1][0] < position:
            line = msgspec.structs.replace(line, ts=None)
            history.append((position, line))
            self.changed_at = max(self.changed_at, position)
            self._vault.declare(position, msgspec.json.encode(line).decode())

    def spec(self, name: str) -> EffectSpec:
        if name not in self._specs:
            hint = did_you_mean(name, self._specs) or "; call guard.register_effect first"
            raise SpeculationInvariantError(f"no effect named {name!r} is registered{hint}")
        return self._specs[name]

    def declaration(self, name: str) -> Declaration:
        """Every name that a caller gives for an effect comes through here."""
        if type(name) is not str or name not in self._specs:
            name = name_of(name, "an effect's name")
            self.spec(name)
        return self._catalogue[name]

    def safe_to_reach(self) -> list[str]:
        return [name for name in self._specs if self._catalogue[name].safe_to_reach]

    def declared_before(self, name: str, position: int) -> Iterator[Register]:
        """The lines that declared an effect and its undo. A call keeps what it was made under."""
        if line := self._latest(name, position):
            yield line
            if line.compensator and (undo := self._latest(line.compensator, position)):
                yield undo

    def _latest(self, name: str, position: int) -> Register | None:
        for start, line in reversed(self._history.get(name, ())):
            if start < position:
                return line
        return None

    def _require_safe_undo(self, spec: EffectSpec) -> None:
        undo = spec.compensator
        trial = Catalogue(NO_POLICY)
        for each in spec, self._specs.get(undo) if isinstance(undo, str) else undo:
            if each is not None:
                trial.register(each.line())
        declaration = trial[spec.line().effect]
        if undo is not None and not (declaration.compensable or declaration.idempotent):
            raise SpeculationInvariantError(
                f"{spec.name} is {spec.effect_class}, so its compensator would never run; "
                "register it as compensable, or leave the compensator out"
            )
        if (declaration.compensable or undo is not None) and not declaration.safely_undone:
            raise SpeculationInvariantError(
                f"{spec.name} {undo_fault(declaration.undo)}. An undo is retried after timeouts "
                "and crashes, so give it compensator=EffectSpec(name, 'idempotent', function); "
                "if there is no true undo, register it as deferred"
            )
