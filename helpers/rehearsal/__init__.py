"""`rehearse`: running a training script for GPUs on CPU ranks, and holding it against one device.

In the caller, `rehearsing` checks the arguments and chooses how to start the script. A `job` makes
each run: `processes` starts it, on Linux from the `fork_server`, and `following` reads its `events`
until it ends. `comparisons` starts the further runs, on one device and from a checkpoint. `rules`
explains what one run shows by itself, and `report` puts it all together.

In each process of the script, `setup` turns on pretend CUDA, the guards, and the `watchers` that
send the events. `watchers.first_step` records the first step, or repeats it from a `replay`. If the
script spawns its own ranks, `spares` has them ready.
"""
