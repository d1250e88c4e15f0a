"""`batchlab fit`: `predict`'s tracing, around a whole unchanged script.

`fitting` asks a `process` for a trace of each variant that it needs, such as another batch size.
In that process, `inside` runs the script as rank 0, and `summary` describes what it did.

Four modules supply what the script would find on a cluster: `devices` its GPU, `weights` what it
loads, `loaders` its batches, and `wrappers` (with `fsdp1`) its other ranks.
"""
