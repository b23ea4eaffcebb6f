"""The run-time guard: it writes the journal, and asks the auditor before each decision.

A program sees `api` and `handles`. Behind them, `admit` rules on each call and `send` makes it.
`merge` forks and decides units, `state` keeps what branches share, and `settle` pays what is owed.
All of them write through `journal`, which keeps its lines and values in a `storage`.
"""
