"""Keeping a guarded run out of the user's experiment trackers.

An installed tracker is turned off by its own switch. One that is missing gets a stand-in, but only
if the user's code cannot do without it: a laptop often lacks what the cluster has.
"""

import ast
import linecache
import os
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from helpers.guards.switch import Change, Guard, Stock
from helpers.usercode import ownership

TRACKERS = {"wandb", "mlflow", "comet_ml", "neptune", "neptune_scale", "clearml", "aim"}
TRACKERS |= {"swanlab", "trackio", "dvclive", "dagshub"}
SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def _start_disabled(_guard: Guard, stock: Stock, /, *args: object, **kwargs: object) -> Any:
    return stock(*args, **kwargs | {"mode": "disabled"})


def _start_wandb(guard: Guard, stock: Stock, /, *args: object, **kwargs: object) -> object:
    run = _start_disabled(guard, stock, *args, **kwargs)
    os.makedirs(run.dir, exist_ok=True)  # Scripts save there, and only a live run makes it.
    return run


def _start_comet(_guard: Guard, stock: Stock, /, *args: object, **kwargs: object) -> object:
    return stock(*args, **kwargs | {"disabled": True})


def _local_mlflow_store(guard: Guard, _stock: Stock, *_: object, **__: object) -> str:
    """Return a store in the scratch folder, since MLflow has no switch for "off"."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    return (guard.scratch / "t" / f"mlruns-{os.getpid()}").as_uri()


# These turn a tracker off even where an argument in the script would override its variable.
TRACKER_FUNCTIONS: dict[str, dict[str, Change]] = {
    "wandb": {
        "init": _start_wandb,
        "login": lambda *_, **__: True,
        # A run that a notebook began earlier is online, and sends from a process of its own.
        "sdk.wandb_run.Run._log": lambda *_, **__: None,
    },
    "swanlab": {"init": _start_disabled},
    "comet_ml": {"Experiment.__init__": _start_comet},
    "mlflow.tracking._tracking_service.utils": {"_resolve_tracking_uri": _local_mlflow_store},
}


class Inert(str):
    """Accepts whatever a script does with a tracker. It is a string, as a run's name would be."""

    def __new__(cls, *_: object) -> "Inert":
        return super().__new__(cls, "stand-in")

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("connect", "connect_configuration"):  # ClearML's return their argument.
            return lambda configuration, *_, **__: configuration
        if name == "dir":  # Scripts save under `wandb.run.dir`.
            return tempfile.gettempdir()
        return {"resumed": False, "sweep_id": None, "step": 0}.get(name, Inert())

    def __call__(self, *args: object, **kwargs: object) -> object:
        is_decorating = len(args) == 1 and not kwargs and hasattr(args[0], "__code__")
        return args[0] if is_decorating else Inert()

    def __getitem__(self, _key: object) -> "Inert":
        return Inert()

    def __setitem__(self, _key: object, _value: object) -> None:
        pass

    def __enter__(self) -> "Inert":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Inert)

    def __mro_entries__(self, _bases: object) -> tuple[type, ...]:
        return ()


class _Config(dict[str, object]):
    """Scripts read their hyperparameters back from `wandb.config`."""

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(f"the config of the stand-in tracker has no {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def update(self, values: Any = (), **_: object) -> None:  # type: ignore[override]
        super().update(values if hasattr(values, "keys") else getattr(values, "__dict__", {}))


class StandIn(ModuleType):
    """The module that a script gets in place of a tracker that is not installed."""

    __version__ = "999.0"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if name in ("wandb", "swanlab", "trackio"):
            self.config = _Config()

    def __getattr__(self, name: str) -> object:
        return getattr(Inert(), name)

    def init(self, *_: object, config: object = None, **__: object) -> Inert:
        if isinstance(self.config, _Config):
            self.config.update(config)
        self.run = Inert()
        vars(self.run)["config"] = self.config
        return self.run


class MissingTrackers:
    """An import finder. Last in `sys.meta_path`, it is asked only for what is missing."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if isinstance(sys.modules.get(package), StandIn) or (
            name in TRACKERS and _cannot_do_without(sys._getframe(1))
        ):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _cannot_do_without(frame: FrameType) -> bool:
    """Whether the user's own code is importing, and is not ready for an `ImportError`."""
    stack = (outer for outer, _ in traceback.walk_stack(frame))
    importer, *callers = (f for f in stack if "importlib._" not in f.f_code.co_filename)
    if not ownership.is_users(importer.f_code.co_filename):
        return False
    on_purpose = {"ImportError", "ModuleNotFoundError"}
    if _caught_at(importer) & {*on_purpose, "Exception", "BaseException"}:
        return False
    # Further out, `except Exception` is more likely to be around all of `main()`.
    users = (caller for caller in callers if ownership.is_users(caller.f_code.co_filename))
    return not any(_caught_at(caller) & on_purpose for caller in users)


def _caught_at(frame: FrameType) -> set[str]:
    """Name the exceptions that a `try` or a `suppress` around the frame's line would catch."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # A notebook's cell, with a magic command.
        return set()
    caught: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Try | ast.With) and (
            node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
        ):
            if isinstance(node, ast.With):
                caught += node.items
            else:
                caught += [handler.type or ast.Name("BaseException") for handler in node.handlers]
    return {name.id for part in caught for name in ast.walk(part) if isinstance(name, ast.Name)}
