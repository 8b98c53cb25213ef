"""Adds the custom ops to the wheel when build.sh asks for them. An ordinary install compiles nothing."""

import os
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

LIBRARY = os.environ.get("HYPER_PARALLEL_BUNDLE_LIBRARY")


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        self.copy_file(LIBRARY, str(Path(self.build_lib, "hyper_parallel", "custom_ops", "libhyper_parallel_ops.so")))


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the library does not use Python's C API


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if LIBRARY:
    setup(cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": PlatformWheel}, distclass=BinaryDistribution)
else:
    setup()
