"""Memory without a GPU: measured with `track`, predicted with `predict`. See docs/memory.md."""

from helpers.memory.allocator import CachingAllocator
from helpers.memory.gpus import GPU, GPUS
from helpers.memory.meta_cuda.shapes import PredictionError
from helpers.memory.oom import read_oom
from helpers.memory.prediction import predict
from helpers.memory.report import Convolution, Prediction
from helpers.memory.scripts.fitting import ScriptPrediction, predict_script
from helpers.memory.sweeps import Sweep
from helpers.memory.tensors import track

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
