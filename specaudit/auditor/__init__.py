"""From paths to findings: reads each history, builds its graph and runs the rules."""

from specaudit.auditor.api import audit
from specaudit.auditor.findings import Finding, ProofLine, Rederive
from specaudit.auditor.outcome import Audit, Hidden, Stale, Summary

__all__ = ["Audit", "Finding", "Hidden", "ProofLine", "Rederive", "Stale", "Summary", "audit"]
