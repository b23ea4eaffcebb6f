"""Runs a program again under one fault after another, and judges each run against a clean one.

`points` picks the faults, `calls` reads a run, `compare` finds the harm in it, `proof` has the
rules prove that harm, and `sweep` drives them. `command` runs a program in a process of its own.
"""
