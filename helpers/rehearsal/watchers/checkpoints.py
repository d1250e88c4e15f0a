"""Watching what the script saves, and whether it would load that if it were started again."""

import contextlib
import linecache
import os
import re
import shutil
import time
from pathlib import Path

from helpers.guards.overlay import Overlay
from helpers.guards.switch import unguarded
from helpers.rehearsal import events
from helpers.rehearsal.watchers.state import Training, calling_functions, users_frames, users_line

# These must run on every rank, and write a small file from each. The user cannot change that.
_FRAMEWORK_SAVES = ("accelerate.checkpointing.save_accelerator_state", "hydra.core.utils._save_")
# What these write is a cache, such as matplotlib's list of fonts, and not the script's output.
_CACHING = re.compile(
    r"importlib\._bootstrap|torch\.hub\.|huggingface_hub\.(file_download|_snapshot)"
    r"|datasets\.(builder|arrow_)|transformers\.dynamic_module"
)
# These list folders, but not for a checkpoint: to find a module, or a name for the next log.
_NOT_SEEKING = re.compile(r"importlib|pkgutil|.*\.loggers\.|.*warn_if_dir_not_empty")
_SAVE = re.compile(r"^(?!\s*def )[^#]*\b_?save(_\w+)?\(")
_LOAD = re.compile(r"^[^#]*(load_state|load_checkpoint|ckpt_path|resume)", re.MULTILINE)


class Checkpoints:
    """Follows the script's use of files, and keeps a copy of its first save to resume from."""

    def __init__(self, training: Training) -> None:
        self._training, self._overlay = training, Overlay(training.plan.scratch)
        # What the script did with which paths, before it began to train.
        self._early: dict[str, set[str]] = {use: set() for use in ("read", "probe", "list", "make")}
        self._written: list[Path] = []  # Since the last step.
        self._has_snapshot = bool(training.plan.resume_from)
        training.before_backward.append(self._read_source)
        training.after_saving.append(self._take_snapshot)

    def note_use(self, use: str, path: str) -> None:
        """Record one use of a path: "read", "probe", "list", "make" or "write"."""
        training = self._training
        if use == "write":
            self._note_write(Path(path))
        elif training.backwards or training.is_in("load"):
            return
        elif training.plan.resume_from:
            found = Path(self._overlay.to_read(path))
            is_own_save = found.is_relative_to(self._overlay.copies) and found.is_file()
            if use == "read" and is_own_save and events.is_checkpoint(found):
                training.observe("loaded")
        elif use == "probe" and os.path.isdir(path):  # Any script asks whether a folder is there.
            return
        elif use != "list" or not any(map(_NOT_SEEKING.match, calling_functions())):
            self._early[use].add(os.path.abspath(path))

    def _note_write(self, path: Path) -> None:
        functions, training = calling_functions(), self._training
        if any(map(_CACHING.match, functions)):
            return
        by_framework = any(name.startswith(_FRAMEWORK_SAVES) for name in functions)
        stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in users_frames()]
        training.send(events.Wrote(path, users_line(), by_framework, stack))
        if training.steps:
            self._written.append(path)

    def _was_looked_for(self, file: Path) -> bool:
        """Return whether the script looked for this file, or for or in a folder above it."""
        early = self._early
        tried = early["read"] | early["list"] | (early["probe"] - early["make"])
        # `file` has its links resolved. Of a million paths, resolve only those that can match.
        likely = (path for path in tried if os.path.basename(path) in file.parts)
        return any(file.is_relative_to(self._overlay.resolve(path)) for path in likely)

    def _take_snapshot(self) -> None:
        """Keep the first save. The steps that follow it here show what resuming has to give."""
        training, written, self._written = self._training, self._written, []
        checkpoints = [path for path in written if events.is_checkpoint(path) and path.is_file()]
        if self._has_snapshot or not checkpoints:
            return
        # It may look only for a small file beside the checkpoint, which says where it stopped.
        wanted = (path for path in (*checkpoints, *written) if self._was_looked_for(path))
        if not (first := checkpoints[0] if training.plan.resumes_by_flag else next(wanted, None)):
            return
        self._has_snapshot, folder = True, training.plan.scratch / f"saved-{os.getpid()}"
        # Another rank may remove a file meanwhile. Resuming is then listed as not checked.
        with contextlib.suppress(OSError):
            sizes = {path: path.stat().st_size for path in checkpoints}
            with unguarded():
                shutil.copytree(self._overlay.copies, folder, symlinks=True)
            training.send(events.Snapshot(folder, first.name, sizes, training.steps, time.time()))

    def _read_source(self) -> None:
        """Search the script's text, once, for lines that save, load or use `.grad`."""
        # The report names saving and loading that did not run, which only the text can show.
        if self._training.backwards:
            return
        codes = [frame.f_code for frame in users_frames()]
        places = {(c.co_filename, line) for c in codes for *_, line in c.co_lines() if line}
        saves = sorted(place for place in places if _SAVE.search(linecache.getline(*place)))
        text = "".join(line for code in codes for line in linecache.getlines(code.co_filename))
        reads_gradients = bool(re.search(r"\.grad\b", text))
        self._training.send(events.Source(saves, bool(_LOAD.search(text)), reads_gradients))
