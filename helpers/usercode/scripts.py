"""Finding a user's script, and running it in one of our processes as `python` would."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

from helpers.usercode import launchers, ownership
from helpers.usercode.patching import Patches, Stock, caller_of_patch

_OUR_PACKAGE = sys.modules["helpers"]
OVERRIDES = {
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "agg",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",  # Libraries insist on one. Nothing listens there.
}


def find_module(name: str) -> Path:
    """Find a module's file."""
    # Not by `find_spec`, which would run its package's code outside the rehearsal.
    for folder in (os.getcwd(), *sys.path):
        stem = os.path.join(folder, *name.split("."))
        for file in (Path(stem, "__main__.py"), Path(f"{stem}.py")):
            if file.is_file():
                return file.absolute()
    raise FileNotFoundError(
        f"there is no module {name!r}. Give its dotted name, such as package.train, and start in "
        "the folder that holds the package."
    )


def find_script(target: str | os.PathLike[str]) -> Path:
    """Return a script's whole path, or raise an error that says what to give."""
    script = Path(target).expanduser().absolute()
    if not script.is_file():
        raise FileNotFoundError(
            f"there is no script {os.fspath(target)!r}. Give the path of a Python file, without "
            "`python` or `torchrun`, and then each of its arguments separately."
        )
    if script.suffix in (".sh", ".ipynb", ".slurm", ".sbatch", ".bat", ".yaml"):
        raise ValueError(
            f"{script.name} is not a Python script. Give the .py file that does the training. "
            "In a notebook, call rehearse on a function, or memory.predict on a model."
        )
    return script


def environment() -> dict[str, str]:
    """Return the variables for a script that is to see no job, no GPU and no screen."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in launchers.TORCHRUN_VARIABLES and not name.startswith("SLURM_")
    }
    return inherited | OVERRIDES


def run_as_main(command: list[str], module: str | None = None) -> None:
    """Run the script `command[0]` with its arguments, or run `module` as `python -m` does."""
    sys.argv = list(command)
    import_from_beside(command[0], module)
    if module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")


def import_from_beside(script: str, module: str | None) -> None:
    """Put the script's folder first on the path, or for a module the current folder."""
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(script)))
    # We may have imported `datasets`, say, where the script means its own `datasets.py`.
    own = {found.name for found in pkgutil.iter_modules(sys.path[:1])}
    own -= {"helpers", *sys.stdlib_module_names}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]


def prefer_users_helpers(patches: Patches) -> None:
    """Give a script that has a `helpers` of its own that one, although ours is imported."""
    patches.wrap(builtins, "__import__", _import_users_helpers)


def _import_users_helpers(stock: Stock, name: str, *args: object, **kwargs: object) -> object:
    is_ours = name.partition(".")[0] == "helpers" and sys.modules.get("helpers") is _OUR_PACKAGE
    if is_ours and ownership.is_users(caller_of_patch().f_code.co_filename):
        ours = Path(ownership.HELPERS).resolve().parent
        folders = (folder for entry in sys.path if (folder := Path(entry).resolve()) != ours)
        with_helpers = (f for f in folders if [*f.glob("helpers.py"), *f.glob("helpers/*.py")])
        if found := next(with_helpers, None):
            for file in found.glob("helpers/*"):
                sys.modules.pop(f"helpers.{file.stem}", None)
            # By hand, since a folder with no `__init__.py` would lose to our package on any path.
            spec = PathFinder.find_spec("helpers", [str(found)])
            assert spec
            sys.modules["helpers"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["helpers"])  # type: ignore[union-attr]
    return stock(name, *args, **kwargs)
