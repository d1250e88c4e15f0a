"""What a GPU would supply: virtual devices, SyncBatchNorm's kernels, and pretend CUDA.

`cpu_as_cuda` runs code that was written for GPUs on the CPU. It is made of `cuda_answers`, which
says that there are GPUs, `cuda_tensors`, which keeps tensors off them, `devices` for DataParallel,
and `batchnorm` for SyncBatchNorm. Each of those is also used alone.
"""
