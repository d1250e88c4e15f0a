"""Comparing a gradient with one device's, for `audit` and `rehearse`.

Two runs of a step can be compared only if nothing but the split of the batch differs. `noise` gives
both the same random numbers, `statistics` fixes what BatchNorm divides by, and `gaps` measures what
is left.
"""
