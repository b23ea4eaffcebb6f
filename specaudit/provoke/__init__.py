"""Runs a program again under one fault after another, and judges each run against clean ones.

`sweep` drives the rest:

1. `points` picks the faults, and `command` runs the program under one, which `recorder.faults`
   injects;
2. `runs` reads the run's record as a list of calls;
3. `applications` counts what the services really did, and `recorder.words` guesses from names
   where the record does not say;
4. `compare` finds what the run left wrong, and `explain` says why;
5. `proof` writes that as a journal, and `judge` has the rules make a finding of it.
"""
