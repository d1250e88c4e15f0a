"""`audit`: what will change when a model trains on many devices.

`auditor` calls the checks in turn: `sampler_checks`, `memory_checks` and `model_checks`. The last
runs `probes` in `ranks`, and `gradients` compares their results. All write to one `Outcome`.
"""
