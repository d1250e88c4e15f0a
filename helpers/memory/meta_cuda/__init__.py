"""CUDA on meta tensors, which have shapes and no data. `emulation` pretends it with real values.

A call in the traced step passes these layers, from the outside in:

1. `meta_as_cuda` turns the devices that it names into "meta".
2. `casts` applies CUDA's autocast, and `kernels` chooses CUDA's fused kernels.
3. PyTorch's own autograd records it.
4. `tracer` logs the storages that each operator makes.
5. `operators` runs the operator: with `shape_rules`, or on `values` if shapes are not enough.
"""
