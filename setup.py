"""Packs the course into the wheel, for `batchlab start`. All else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithCourse(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for file in runpy.run_path("helpers/labbook/material.py")["course_files"](Path()):
            target = Path(self.build_lib, "helpers", "material", file)
            self.mkpath(str(target.parent))
            self.copy_file(str(file), str(target))


setup(cmdclass={"build_py": BuildWithCourse})
