"""Seeing random draws, so that the rules can tell who repeats whose.

A draw is known by its generator's state just before it. Values would not do: two ranks that flip
a coin agree half of the time.
"""

# ruff: noqa: SIM905  (the lists of names would take a line for each)

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from helpers.comparing.noise import calling_frame
from helpers.emulation.cuda_tensors import keep_active
from helpers.rehearsal.events import Draw
from helpers.rehearsal.watchers.state import Training, users_line
from helpers.usercode import ownership
from helpers.usercode.generators import generators_of, state_of
from helpers.usercode.patching import Stock, caller_of_patch
from helpers.usercode.tensors import tensors_in

NOISE = set(
    """rand randn randint randperm rand_like randn_like randint_like normal normal_ uniform_ random_
    bernoulli bernoulli_ multinomial poisson exponential_ gumbel_softmax""".split()
)
DROPOUT = set(
    """dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout lstm gru rnn_tanh
    rnn_relu scaled_dot_product_attention multi_head_attention_forward""".split()
)
NUMPY_NOISE = "rand randn randint random normal standard_normal uniform choice permutation".split()
GENERATOR_NOISE = "integers random normal standard_normal uniform choice permutation".split()

_seedings = 0  # How often this process has seeded one of the global generators.


class LoadingDraws:
    """Finds the generators that move while a batch is loaded, in a rank or in its worker."""

    def __init__(self, dataset: object) -> None:
        self._generators: dict[str, object] = {"PyTorch's generator": torch.default_generator}
        self._generators |= {"NumPy's generator": np.random, "Python's `random`": random}
        # A stream's own generator usually shuffles it, and must then be the same on every rank.
        if not isinstance(dataset, torch.utils.data.IterableDataset):
            self._generators |= generators_of(dataset)
        self.start()

    def start(self) -> None:
        self._states = {name: state_of(generator) for name, generator in self._generators.items()}
        self._seedings = _seedings

    def finish(self) -> list[Draw]:
        before, reseeded = self._states, self._seedings != _seedings
        self.start()
        if reseeded:  # The data set seeds each sample itself, so the state before says nothing.
            return []
        return [
            Draw(name, state, generator=_kind_of(self._generators[name]))
            for name, state in before.items()
            if self._states[name] != state
        ]


class StepDraws(TorchFunctionMode):
    """Notes the first draw at each place in the code, for each backward pass."""

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training
        # A GPU has a generator of its own, which `torch.cuda.manual_seed(seed + rank)` seeds alone.
        # Here its draws come from the CPU's, so its state is kept as a seed and a count of draws.
        self._gpu_seed: int | None = None
        self._gpu_draws = 0
        patches = training.patches
        keep_active(self, patches)
        for name in ("manual_seed", "manual_seed_all"):  # `torch.manual_seed` calls the second.
            patches.before(torch.cuda, name, self._seed_gpu)
        for module in (np.random, random):
            patches.before(module, "seed", _count_seeding)
        for name in NUMPY_NOISE:
            patches.wrap(np.random, name, partial(self._draw_from_numpy, np.random))
        # The methods of NumPy's own class cannot be replaced, so the user's code gets a subclass.
        self._generator_class = type("Generator", (np.random.Generator,), {})
        for name in GENERATOR_NOISE:
            patches.wrap(self._generator_class, name, self._draw_from_generator)
        patches.wrap(np.random, "default_rng", self._make_generator)

    def __torch_function__(self, func: Stock, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (name not in NOISE and name not in DROPOUT) or not self._is_watching():
            return func(*args, **kwargs)
        own = kwargs.get("generator")
        before = state_of(own or torch.default_generator)
        result = func(*args, **kwargs)
        if state_of(own or torch.default_generator) == before:
            return result
        on_gpu = kwargs.get("device") is not None or tensors_in(args)
        state = before
        if on_gpu and own is None and self._gpu_seed is not None:
            self._gpu_draws += 1
            state = hash((self._gpu_seed, self._gpu_draws))
        shape = tuple(tensors_in(result)[0].shape)
        self._note(name, (state, before), shape, own or torch.default_generator)
        return result

    def _make_generator(self, stock: Stock, *args: object, **kwargs: object) -> object:
        made = stock(*args, **kwargs)
        is_users = ownership.is_users(caller_of_patch().f_code.co_filename)
        return self._generator_class(made.bit_generator) if is_users else made

    def _draw_from_generator(
        self, stock: Stock, generator: object, *args: object, **kwargs: object
    ) -> object:
        return self._draw_from_numpy(generator, stock, generator, *args, **kwargs)

    def _draw_from_numpy(
        self, generator: object, stock: Stock, *args: object, **kwargs: object
    ) -> object:
        if not self._is_watching():
            return stock(*args, **kwargs)
        before, result = state_of(generator), stock(*args, **kwargs)
        self._note(stock.__name__, (before, before), getattr(result, "shape", ()), generator)
        return result

    def _is_watching(self) -> bool:
        return not self._training.is_in("load", "backward")

    def _note(
        self, name: str, states: tuple[int, int], shape: tuple[int, ...], generator: object
    ) -> None:
        """Add a draw to the pending backward pass, if it is the first from its line."""
        frame = calling_frame()
        # One number is often a decision that ranks must share, such as which layer to skip.
        is_users = ownership.is_users(frame.f_code.co_filename)
        if np.prod(shape) <= 1 and (generator is not torch.default_generator or not is_users):
            return
        function = frame.f_code.co_qualname.lower()
        dropout = name in DROPOUT or "drop" in function or "stochastic_depth" in function
        site = f"{name} {frame.f_code.co_filename}:{frame.f_lineno}"
        if site not in (draws := self._training.pending.draws):
            rows = shape[0] if shape else None
            kind = _kind_of(generator)
            draws[site] = Draw(site, states[0], users_line(), dropout, rows, kind, states[1])

    def _seed_gpu(self, seed: int) -> None:
        self._gpu_seed, self._gpu_draws = int(seed), 0
        _count_seeding()


def _kind_of(generator: object) -> str:
    kinds: dict[object, str] = {
        torch.default_generator: "torch",
        np.random: "np.random",
        random: "random",
    }
    return kinds.get(generator, "own")


def _count_seeding(*_: object, **__: object) -> None:
    global _seedings
    _seedings += 1
