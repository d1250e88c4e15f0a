"""A child process runs only if it is guarded itself, or known to change nothing.

No overlay reaches into another program, and a list of the harmful ones could never be whole.
"""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

from helpers.guards.switch import Guard, RefusedError, Stock, unguarded, wrap
from helpers.usercode.ownership import HELPERS

# Programs that change nothing, whatever their arguments.
_READERS = """cat|cd|cut|df|dir|du|echo|exit|fc-list|free|getconf|grep|head|id|ls|lscpu|nproc
    |printenv|ps|pwd|sleep|tail|tr|true|uname|ver|wc|which|whoami"""
# For the others, every option has to be known. Git and GNU programs accept any abbreviation of a
# long option, so a list of the harmful ones would miss `--dirt` for `--dirty`.
_GIT_OPTION = r"""-[a-zA-Z0-9]+|--(abbrev|abbrev-commit|abbrev-ref|all|always|branch|cached|count
    |date|decorate|exact-match|exclude-standard|first-parent|format|git-dir|is-inside-work-tree|long
    |match|max-count|name-only|name-status|no-color|no-patch|oneline|others|porcelain|pretty|quiet
    |short|show-toplevel|stat|symbolic-full-name|tags|untracked-files|verify|)(=\S*)?"""
_READ_ONLY = re.compile(
    rf"""({_READERS})(\ .*)?
    | hostname(\ -[fiIs])? | date(\ -u)?(\ \+\S*(\ [^-\s]\S*)*)? | ldconfig\ -p | sysctl\ -n\ [\w.]+
    | nvidia-smi(\ (-L|--list-gpus|-q|-x|topo\ -m|(-i|--id|-d|--display)[\ =][\w,:.-]+
        |--query(-[\w-]+)?(=\S+)?|--format=\S+))*
    # `git diff` and `--dirty` rewrite the index. So would `status`, but for GIT_OPTIONAL_LOCKS.
    | git(\ -C\ \S+)?(\ --no-pager)?\ (
        (cat-file|describe|diff-index|log|ls-files|rev-list|rev-parse|show|status|version)
            (\ ([^-\s]\S*|{_GIT_OPTION}))*
        | --version | branch(\ --show-current)? | remote(\ -v|\ get-url\ \w+)?
        | config(\ --(global|local))?\ (--get\ \S+|--list|-l|[\w-]+\.\S+))""",
    re.VERBOSE,
)
_SYSTEM_FOLDERS = ("", "/bin", "/sbin", "/usr/bin", "/usr/sbin")
_HARMLESS_REDIRECTION = re.compile(r"\d?>\s*(&\d|/dev/null|NUL)(?!\S)")
# These would fail without a terminal or a cluster, so we answer in their place.
_ANSWERS = {"stty size": "24 80", "scontrol show hostname": "localhost"}
AUDIT_EVENTS = {"os.exec", "os.posix_spawn", "os.spawn", "os.startfile", "os.system"}

# Python imports `sitecustomize` as it starts, so this reaches every Python that the user's code
# starts. If it failed, Python would go on without the guards.
_SITECUSTOMIZE = """
import os, pathlib, sys, traceback
try:
    if "multiprocessing.resource_tracker" not in str(sys.orig_argv):
        sys.path.insert(0, {root!r})
        from helpers.guards.guarding import guard_process
        del sys.path[0], sys.modules["helpers"]  # The user may have a module of that name.
        guard_process(pathlib.Path(__file__).parent.parent, landlock=False)
except BaseException:
    traceback.print_exc()
    os._exit(1)
"""


def wrap_commands() -> None:
    wrap(os, "system", lambda _guard, _stock, command: subprocess.call(command, shell=True))
    wrap(subprocess.Popen, "__init__", _popen)
    wrap(BaseProcess, "start", _start_process)


def refuse_other_ways(guard: Guard, event: str, args: tuple[Any, ...]) -> None:
    """Stop a program that is started by a call for which we have no stand-in."""
    if event in ("os.startfile", "os.system"):
        words = _words(args[0])
    else:
        program, words, environment = args[-3:]
        words = [os.fsdecode(program), *_words(words)[1:]]
        path = (os.environ if environment is None else environment).get("PYTHONPATH", "")
        if _may_run(words) and path.startswith(str(guard.scratch / "site")):
            return
    guard.skip("command", command := " ".join([os.path.basename(words[0]), *words[1:]]))
    raise RefusedError(f"to run `{command}`")


def _python_path(guard: Guard, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the PYTHONPATH that guards a child. A tool may have written its own `site` first."""
    site = guard.scratch / "site"
    with unguarded():
        if not site.exists():
            site.mkdir(exist_ok=True)
            program = _SITECUSTOMIZE.format(root=os.path.dirname(os.path.dirname(HELPERS)))
            (site / "sitecustomize.py").write_text(program, "utf-8")
    others = environment.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys([str(site), *filter(None, others)]))}


def _start_process(guard: Guard, stock: Stock, process: BaseProcess) -> None:
    """Start a process of `multiprocessing` under the guards, even if it is a new Python."""
    with patch.dict(os.environ, _python_path(guard, os.environ)):
        stock(process)


def _popen(guard: Guard, stock: Stock, /, *args: object, **kwargs: object) -> None:
    """Start the command if it may run, and otherwise a harmless one in its place."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    environment = os.environ if given.get("env") is None else given["env"]
    given["env"] = {**environment, **_python_path(guard, environment), "GIT_OPTIONAL_LOCKS": "0"}
    text = " ".join(words := _words(given["args"]))
    if given.get("shell"):
        words = ["sh", "-c", text]
    elif given.get("executable"):
        words[0] = os.fsdecode(given["executable"])
    if not _may_run(words):
        given.update(args=_stand_in(guard, text), shell=True, executable=None)
    stock(*call.args, **call.kwargs)


def _stand_in(guard: Guard, command: str) -> str:
    """Return a harmless command to run in place of this one."""
    for start, answer in _ANSWERS.items():
        if command.startswith(start):
            return f"echo {answer}"
    if re.fullmatch(r"mkdir [^;&|<>$`]*", command):  # The script will need these folders.
        for word in shlex.split(command.replace("\\", "/"))[1:]:
            if not word.startswith("-"):
                os.makedirs(word, exist_ok=True)
    else:
        guard.skip("command", command)
    return "exit 0"


def _words(command: Any) -> list[str]:
    return [*map(os.fsdecode, command if isinstance(command, list | tuple) else [command])]


def _may_run(words: list[str]) -> bool:
    """Return whether a command is a Python that will be guarded, or is known to only read."""
    folder, name = os.path.split(words[0])
    if name.startswith("python"):
        # It must be ours, as another has no PyTorch. With these flags it skips `sitecustomize`.
        is_ours = os.path.dirname(shutil.which(words[0]) or "") == os.path.dirname(sys.executable)
        return is_ours and not any(re.fullmatch(r"-[a-zA-Z]*[EIS][a-zA-Z]*", w) for w in words)
    if folder not in _SYSTEM_FOLDERS:
        return False
    if name in ("sh", "bash") and words[1:2] == ["-c"]:
        text = _HARMLESS_REDIRECTION.sub("", " ".join(words[2:]))
        # Without its quotes, `"--dirty"` is seen as the option that it is.
        parts = re.split(r"[;&|\n]", re.sub(r"""["'\\]""" if os.name != "nt" else '"', "", text))
        commands = [part.split() for part in parts if part.strip()]
        return not re.search(r"[>`]|[$<]\(", text) and all(map(_may_run, commands))
    return bool(_READ_ONLY.fullmatch(" ".join([name, *words[1:]])))
