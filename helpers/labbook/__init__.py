"""The lab book: checks and hints, a learner's copy of the course, and their progress.

- `check(id, answer)` is in `checking`. `judging` runs the exercise's function from `exercises/`,
  which tries the answer on one `Case` after another. `comparing` says whether a result is right,
  and `blame` whose fault an exception is. The outcome is a `verdicts.Result`.
- A result is saved in the notebook, with a digest of the answer's code from `definitions`.
  `summarizing` (`summary()`) and `progress` (`batchlab status`) read it back through `saved`.
- `notebook_files` reads a notebook. `editions` says which labs it holds, and `starters` which
  exercises are untouched.
- `batchlab start` makes a `working_copy` of the course's `material`, and `carrying_over` brings
  work from the clone into it. `copies` makes the labs from their solutions.
"""
