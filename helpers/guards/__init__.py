"""Running a user's code without changing anything of theirs, on disk or over the network.

Start at `guarding`, which has `guarded` for a block and `guard_process` for a whole process. The
guards have three layers:

1. Wrappers send each write to an `overlay` in a scratch folder, and skip whatever else could change
   something. They are in `files`, `libraries`, `commands`, `network` and `trackers`, and `switch`
   turns them on and off.
2. An audit hook refuses the writes and commands that get past the wrappers.
3. For a whole process, the `kernel` refuses the writes of native code.
"""
