"""Runs a program again under one fault after another, and judges each run against a clean one.

`sweep` drives the rest. `points` picks the faults, and `command` runs the program under one, which
`recorder.faults` injects. `calls` reads the run, `applications` counts what it really did, and
`compare` finds the harm. `findings` has the rules prove it, from the journal that `proof` writes.
"""
