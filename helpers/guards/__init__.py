"""Running a user's code without changing anything of theirs, on disk or over the network.

`guarding` has the entry points. `switch` turns the wrappers of `files`, `libraries`, `commands`,
`network` and `trackers` on and off. Writes go to an `overlay`, and the `kernel` refuses the rest.
"""
