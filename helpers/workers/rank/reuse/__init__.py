"""Making a spawned rank as good as new after a launch, so that the next launch can use it.

`warm` records the process before its first launch, and goes back to that after each. `heap` covers
all that Python objects hold. `settings` and `torch_settings` cover what lives in C.
"""
