"""What all sources share, and the contract that each of them follows.

A source is a module with a line in the table in `specaudit.adapters`. It provides one function,
`transcribe(files, policy) -> Transcript`, which says what the run did.

A source never raises on bad input, and never passes over it. It calls `Transcript.complain` for
what keeps the audit from being right, which exits 2, and `add_blind_spot` for what this
particular record cannot show. To fill in a transcript, it does the following.

1. It makes a `unit` for each thread, session or workflow. The work that goes on is
   `Branch.kept(unit)`. Work that was thrown away is `discarded` or `given_up`, parallel work is
   `side_by_side`, and the candidates that the policy declares come from `fan_outs.FanOuts`.
2. It makes a `Call` for each attempt that may have reached a service, and appends it to `acts`.
   Anything else, such as a pause for approval, ends with `Ending(unsent=True)` or is left out.
3. It numbers the call with the `repeats.Memory` of its caller, gives it to `repeats.Repeats`, and
   passes a verdict on any earlier call with `repeats.judge`. The attempts of one retry are each
   `unmeant` with an equal `Cause`, so that a report shows them as one block.
4. It sets `rerun_by` on a call that a resume would make again, and calls `end` when a call ends.

`mapping` then applies the policy: classes, keys, receipts, undos, reads and writes.
"""
