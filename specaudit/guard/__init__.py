"""The run-time guard: it refuses what the auditor would report, and writes the journal as it goes.

A program sees `api` and `handles`. Behind them, `admit` rules on each call and `send` makes it.
`merge` forks and decides units, `state` keeps what branches share, and `settle` pays what is owed.
Each of those works on a `scope`, which a `worker` owns and keeps in a `storage`.
"""
