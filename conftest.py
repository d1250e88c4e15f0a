"""Set-up for `pytest --nbval`, which runs the lessons, the labs' solutions and `tests/`."""

import os
from collections import defaultdict
from pathlib import Path

import nbformat
import pytest
from hypothesis import settings
from nbval.plugin import IPyNbCell

from helpers.labbook.material import is_course_notebook
from notebooks.conftest import pytest_collectstart  # noqa: F401  (The solutions draw figures too.)

# Kernels start in the notebook's folder, and the package need not be installed.
_paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.lessons.experiments")


def pytest_addoption(parser):
    parser.addoption(
        "--experiments",
        action="store_true",
        help="with --nbval: then run each lesson's cells out of order and with other numbers",
    )


def pytest_ignore_collect(collection_path):
    """A learner's own notebook beside the lessons is no test of the course."""
    if collection_path.suffix == ".ipynb" and not is_course_notebook(collection_path):
        return True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """End each lesson with more checks, which use the kernel that has just run it."""
    report = yield
    lessons = "notebooks/*.ipynb", "notebooks/electives/*.ipynb"
    if report.passed and any(map(collector.path.match, lessons)):
        report.result.append(_moving_every_control(collector, number=len(report.result)))
        if collector.config.getoption("experiments"):
            report.result.append(_experiments(collector))
    return report


def _moving_every_control(lesson, number):
    source = "from tests.views.controls import move_every_control\nmove_every_control()"
    cell = nbformat.v4.new_code_cell(source, execution_count=1)
    options = defaultdict(bool, check=True)
    return IPyNbCell.from_parent(
        lesson, name="Widgets", cell_num=number, cell=cell, options=options
    )


def _experiments(lesson):
    from tests.lessons.experiments import run_backwards_and_with_other_numbers as test

    return pytest.Function.from_parent(lesson, name="Experiments", callobj=test)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        import torch

        needed, found = mark.args[0] if mark.args else 1, torch.cuda.device_count()
        if found < needed:
            pytest.skip(f"needs {needed} CUDA device(s), and this machine has {found}")
