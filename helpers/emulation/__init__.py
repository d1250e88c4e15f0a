"""What a GPU would supply: devices, SyncBatchNorm kernels, and CUDA's casts and kernels."""
