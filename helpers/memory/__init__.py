"""Memory without a GPU: measured with `track`, predicted with `predict`. See docs/memory.md.

`prediction.predict` takes these steps:

1. `step` checks the arguments.
2. `tracing` copies the model to meta tensors, and runs one of the `loops` on it, with one of the
   `strategies`. `meta_cuda` makes those tensors behave as CUDA's, and `tracking` logs each
   allocation and release as one of the `events`.
3. `workspaces` adds the buffers that the GPU's kernels take for themselves.
4. `prediction` replays the events in the `allocator`, and `report` holds and prints the result.

`sweeps` repeats that for many batch sizes, `remedies` for other settings, and `scripts` around a
whole script. `oom` stands apart: it reads an error message.
"""

from helpers.memory.allocator import CachingAllocator
from helpers.memory.gpus import GPU, GPUS
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.oom import read_oom
from helpers.memory.prediction import predict
from helpers.memory.report import Convolution, Prediction
from helpers.memory.scripts.fitting import ScriptPrediction, predict_script
from helpers.memory.sweeps import Sweep
from helpers.memory.tracking import track

__all__ = [
    "GPU",
    "GPUS",
    "CachingAllocator",
    "Convolution",
    "Prediction",
    "PredictionError",
    "ScriptPrediction",
    "Sweep",
    "predict",
    "predict_script",
    "read_oom",
    "track",
]
