"""Finding the notebooks in a folder, whose they are, and which labs they hold."""

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from helpers.labbook.exercises import LABS, catalogue

MOST_BYTES = 20 * 2**20
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class HandIn:
    learner: str
    path: Path
    labs: list[str]
    cells: list[str]  # The code cells' sources. Stored outputs are never read.
    problem: str = ""  # Why it cannot be run.


def find_hand_ins(folder: Path) -> list[HandIn]:
    """List every file that a learner may have meant to hand in, and each folder that has none."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    found = []
    for entry in sorted(path for path in folder.iterdir() if _is_visible(path.name)):
        if entry.is_dir():
            files = [p for p in sorted(entry.rglob("*")) if _is_hand_in(p, folder)]
            found += [_read(tidy(entry.name), path) for path in files]
            found += [HandIn(tidy(entry.name), entry, [], [], "it holds no notebook")] * (not files)
        elif _is_hand_in(entry, folder):
            found.append(_read(_learner_in(entry.name), entry))
    if not any(hand_in.path.is_file() for hand_in in found):
        raise ValueError(f"there is no notebook in {folder}")
    return found


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _is_hand_in(path: Path, folder: Path) -> bool:
    named = re.search(r"\.ipynb\b|\.(zip|html|pdf)$", path.name, re.IGNORECASE)
    return bool(named) and path.is_file() and all(map(_is_visible, path.relative_to(folder).parts))


def tidy(name: str) -> str:
    """macOS stores an accent as a character of its own, and an old archive may not be UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode()).strip()


def _learner_in(file_name: str) -> str:
    """In a flat folder, the learner is what is left of the name without the lab's."""
    stem = re.split(r"(?i)\.ipynb|\.\w+$", file_name)[0]
    lab = "|".join([*LABS, r"(?<![a-z])lab[ _-]?\d+"])
    rest = re.sub(rf"(?i){lab}|\(\d+\)|-Copy\d+", "", stem)
    return tidy(rest.strip(" _-.") or stem)


def _read(learner: str, path: Path) -> HandIn:
    text = ""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ValueError(
                f"it has {size / 2**20:.0f} MiB, and the limit is {MOST_BYTES // 2**20}"
            )
        if ".ipynb" not in path.name.lower():
            raise ValueError(f"it is a {path.suffix} file. Only .ipynb files can be run")
        text = _decode(path.read_bytes())
        cells = _code_cells(text)
    except (OSError, ValueError) as error:
        return HandIn(learner, path, _labs_in(text.replace('\\"', '"'), path), [], str(error))
    labs = _labs_in("\n".join(cells), None)
    return HandIn(learner, path, labs, cells, "" if labs else "it holds no exercise of any lab")


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _code_cells(text: str) -> list[str]:
    try:
        cells: Any = json.loads(text)["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except json.JSONDecodeError as error:
        raise ValueError(f"it is damaged: {error.msg} (line {error.lineno})") from None
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it is damaged: it is JSON, but not a notebook") from None
    return [source.replace("\r\n", "\n") for source in sources if source.strip()]


def _labs_in(code: str, path: Path | None) -> list[str]:
    """Go by the exercises that it checks or defines. Only a damaged file's name is trusted."""
    checked = re.findall(r"""check\(\s*["'](\w+)""", code)
    ids = [id for id in checked if id in catalogue()] or re.findall(r"def (\w+)", code)
    labs = {catalogue()[id].lab for id in ids if id in catalogue()}
    if not labs and path:
        numbers = [int(number) for number in re.findall(r"(?i)lab[ _-]?(\d+)", path.name)]
        labs = {lab for lab in LABS if lab in path.name or int(lab[:2]) in numbers}
    return sorted(labs)
