"""`launch`: running a function on several ranks, with their output, collectives and faults.

To follow a launch, read `launcher.py`, `caller/supervisor.py` and `rank/main.py`. `caller/` runs in
the kernel, `rank/` runs in each rank, and `collectives/` checks that the ranks' collectives fit
together. The two sides talk only through the dataclasses of `messages`.

    Caller (the kernel)                           Each rank
    RankGroup ── fork it, or take a warm one ───▶ rank/main.py
              ── Job, Start(rank) ──────────────▶ takes on the caller's environment
    CallerStore ◀─ StoreRequest / StoreAnswer ──▶ init_process_group
    Supervisor ◀─ Ready ───────────────────────── calls the function
               ◀─ Printed, Displayed, Progress ──   as it prints
    CollectiveChecker ◀─ Call, NewGroup ─────────   before each; a mismatch raises at once
                      ── AskStatus ─────────────▶   when all are silent, in open calls
                      ◀─ Status ─────────────────   all blocked, in two rounds: a deadlock
    Supervisor ◀─ Returned or Failed ──────────── after its threads and exit handlers
    RankGroup ── kill it, or for a warm rank:
              ── Reset ─────────────────────────▶ rolls its state back (rank/reuse/)
              ◀─ ResetDone(problem) ───────────── is kept only if there is no problem

A new message also needs a `case` in `caller/supervisor.py` or `rank/main.py`. A new kind of
hang is a wrong program in `tests/workers/faults.py`, with the words that its error must have.
"""
