"""`batchlab fit`: `predict`'s tracing, around a whole unchanged script.

`fitting` asks a `process` for a trace of each variant that it needs. There, `inside` runs the
script as rank 0, with `devices` for its tensors, `weights` for what it loads, `wrappers` and
`fsdp1` for its other ranks, and `loaders` for its batches. `summary` describes it.
"""
