"""Each notebook's seconds and memory, ranks included: `python benchmarks/lessons.py`."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient
from report import Report

ROOT = Path(__file__).parents[1]


def pss_of_children() -> int:
    """PSS counts a page that several processes share only once. Linux alone reports it."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(path: Path) -> tuple[float, int]:
    client = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": path.parent}})
    start, peak = time.perf_counter(), 0
    with ThreadPoolExecutor() as thread:
        run = thread.submit(client.execute)
        while not run.done():
            peak = max(peak, pss_of_children())
            time.sleep(0.25)
        run.result()
    return time.perf_counter() - start, peak


if __name__ == "__main__":
    folders = "notebooks", "notebooks/electives", "labs/solutions"
    report = Report()
    for path in (path for folder in folders for path in sorted(ROOT.glob(f"{folder}/*.ipynb"))):
        taken, peak = measure(path)
        name = f"{path.parent.name}/{path.stem}, {peak / 2**30:.2f} GiB"
        if path.parent.name == "solutions":
            print(f"{name:56} {taken:8.3f}")
        else:
            report.target(name, taken, at_most=30)
    sys.exit(report.exit_code)
