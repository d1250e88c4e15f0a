"""Memory without a GPU: measured with `track`, predicted with `predict`. See docs/memory.md."""

from helpers.emulation.shapes import PredictionError
from helpers.memory.allocator import CachingAllocator
from helpers.memory.prediction import Prediction, predict
from helpers.memory.sweeps import Sweep
from helpers.memory.tensors import track

__all__ = ["CachingAllocator", "Prediction", "PredictionError", "Sweep", "predict", "track"]
