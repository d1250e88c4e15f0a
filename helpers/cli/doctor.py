"""`batchlab doctor`: the usual problems with an installation, and their fixes.

Each examination returns what it found, or raises `Trouble`.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from helpers import versions

HELP = "look for the usual problems with this installation"
# Forked ranks share PyTorch's memory. Where each is a new Python, each has a copy.
LEAST_MEMORY = (2 if sys.platform == "linux" else 5) * 2**30
_PIP = f"{sys.executable} -m pip install"


class Trouble(Exception):
    pass


def _python(code: str, python: str = sys.executable) -> str:
    """Run code in a new process, where a broken import or a crash cannot harm the doctor."""
    try:
        done = subprocess.run(
            [python, "-P", "-c", code], capture_output=True, text=True, timeout=300
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(str(error)) from None
    if done.returncode:
        last = done.stderr.rpartition("Traceback (most recent call last):")[2].splitlines()
        said = " ".join(line for line in last if line[:1].strip())
        raise RuntimeError(said or f"exit code {done.returncode}")
    return done.stdout.strip()


def the_package() -> str:
    ours = Path(__file__).parents[1].resolve()
    folders = [Path.cwd() / part for part in (".", "notebooks", "labs")]
    folders += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    for folder in folders:
        for other in (folder / "helpers.py", folder / "helpers" / "__init__.py"):
            if other.is_file() and other.parent.resolve() != ours:
                raise Trouble(
                    f"{other.resolve()} hides the course's `helpers` from notebooks that run "
                    "there. Rename it, and restart the kernel."
                )
        # With no __init__.py it is the other way round: the course's package hides the user's.
        if any((other := folder / "helpers").glob("*.py")) and other.resolve() != ours:
            raise Trouble(
                f"{other.resolve()} has the name of the course's `helpers`, so Python imports only "
                "one of them. Rename it, and restart the kernel."
            )
    return "nothing hides `helpers`"


def the_kernel() -> str:
    from jupyter_client.kernelspec import get_kernel_spec

    spec = get_kernel_spec("python3")
    python = spec.argv[0]
    if python not in ("python", "python3", "python{}.{}".format(*sys.version_info)):
        try:  # Jupyter runs those bare names with its own interpreter, which is this one.
            prefix = _python("import sys; print(sys.prefix)", shutil.which(python) or python)
        except RuntimeError:
            prefix = ""
        if not prefix or Path(prefix).resolve() != Path(sys.prefix).resolve():
            raise Trouble(
                f"Jupyter's 'python3' kernel ({spec.resource_dir}) runs {python}, which is not "
                f"this environment's. Run `{sys.executable} -m ipykernel install --user --name "
                "batchlab`, and choose that kernel in the notebook."
            )
    return "the 'python3' kernel is this environment's"


def pytorch() -> str:
    code = (
        "import torch, torchvision; torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5); "
        "print(f'torch {torch.__version__}, torchvision {torchvision.__version__}, '"
        "f'{torch.cuda.device_count()} GPUs')"
    )
    try:
        return _python(code)
    except RuntimeError as error:
        newest = "{}.{}".format(*versions.PYTORCH[1])
        raise Trouble(
            f"torch and torchvision do not load together ({error}). Their versions must match: "
            f'run `{_PIP} --force-reinstall "torch=={newest}.*" torchvision`.'
        ) from None


def the_versions() -> str:
    if untested := versions.untested():
        raise Trouble(
            f"{' and '.join(untested)}: untested. The course is tested on {versions.tested()}. "
            "It may work, but `launch` is slower on macOS and Windows, and a lesson may print "
            "other numbers. For tested versions, run `python run.py` in a clone."
        )
    return f"the course is tested on these ({versions.tested()})"


def the_widgets() -> str:
    from jupyter_core.paths import jupyter_path

    fix = f"Run `{_PIP} --upgrade ipywidgets jupyterlab_widgets`, and restart JupyterLab."
    try:
        _python("import ipywidgets; ipywidgets.IntSlider()")
    except RuntimeError as error:
        raise Trouble(f"ipywidgets does not work ({error}). {fix}") from None
    extensions = jupyter_path("labextensions", "@jupyter-widgets", "jupyterlab-manager")
    if not any(map(os.path.isdir, extensions)):
        raise Trouble(f"JupyterLab's widget extension is missing, so no slider will show. {fix}")
    return f"ipywidgets {metadata.version('ipywidgets')}, with its JupyterLab extension"


def the_memory() -> str:
    from helpers.usercode.machine import free_memory

    free = free_memory()
    if free < LEAST_MEMORY:
        raise Trouble(
            f"only {free / 2**30:.1f} GiB are free, and a lesson needs about "
            f"{LEAST_MEMORY // 2**30}. Shut down other notebooks' kernels, and other programs."
        )
    return f"{free / 2**30:.1f} GiB are free"


def a_launch() -> str:
    code = (
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"
        "import torch, torch.distributed as dist, helpers\n"
        "def add(): dist.all_reduce(x := torch.ones(1)); return x.item()\n"
        "assert helpers.launch(add, timeout=60) == [2, 2]"
    )
    try:
        _python(code)
    except RuntimeError as error:
        raise Trouble(
            f"two ranks could not add two numbers ({error}). Fix any problem above first. "
            "Then allow Python to accept local connections in your firewall, or set "
            "BATCHLAB_START_METHOD=spawn."
        ) from None
    return "two ranks ran an all_reduce"


EXAMINATIONS: dict[str, Callable[[], str]] = {
    "package": the_package,
    "kernel": the_kernel,
    "PyTorch": pytorch,
    "versions": the_versions,
    "widgets": the_widgets,
    "memory": the_memory,
    "launch": a_launch,
}


def examine() -> int:
    """Print each result; return 1 if anything is wrong."""
    troubles = 0
    for name, examination in EXAMINATIONS.items():
        try:
            print(f"ok       {name}: {examination()}", flush=True)
        except (Trouble, ImportError, KeyError) as error:
            missing = f"{error} is missing or broken. Install the course again."
            print(
                f"TROUBLE  {name}: {error if isinstance(error, Trouble) else missing}", flush=True
            )
            troubles += 1
    return int(troubles > 0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it in the folder that you work in."


def run(options: argparse.Namespace) -> int:
    return examine()
