"""Compiles the C libraries into the package wherever there is a compiler. Without one the install goes on."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

FOLDER = Path("hyper_parallel", "custom_ops")
COMPONENTS = ["ops", *sorted({path.parent.name for path in Path("csrc").glob("*/*.c")})]
# build.sh compiles the components that it was asked for, and names the folder that holds them.
BUNDLE = os.environ.get("HYPER_PARALLEL_BUNDLE")


class BuildLibraries(Command):
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = None
        self.built: list[str] = []

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self) -> None:
        folder = FOLDER if self.editable_mode else Path(self.build_lib, FOLDER)
        if BUNDLE:
            self.copy_tree(BUNDLE, str(folder))
            return
        for component in COMPONENTS:
            library = folder / f"libhyper_parallel_{component}.so"
            library.unlink(missing_ok=True)  # one from other sources must not pass for this one
            try:
                subprocess.run(["bash", "csrc/compile.sh", library, component], check=True)
                self.built.append(library.name)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"warning: going on without {library.name}, which did not compile: {error}", file=sys.stderr)

    def get_output_mapping(self) -> dict[str, str]:
        return {str(Path(self.build_lib, FOLDER, name)): str(FOLDER / name) for name in self.built}

    def get_outputs(self) -> list[str]:
        return list(self.get_output_mapping())


class Build(build):
    sub_commands = (*build.sub_commands, ("build_libraries", None))


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the libraries do not use Python's C API


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if BUNDLE and not os.listdir(BUNDLE):
    setup()
else:
    commands = {"build": Build, "build_libraries": BuildLibraries, "bdist_wheel": PlatformWheel}
    setup(cmdclass=commands, distclass=BinaryDistribution)
