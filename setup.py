"""Has `pip install` compile the CPU's kernels. All else about the package is in setup.cfg."""

import importlib.util
import os
import platform
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

PACKAGE = Path("cnnlab/backends/cpu")
WANTED = os.environ.get("CNNLAB_KERNELS") != "none"

# Loaded by its path, because importing cnnlab needs packages that are not installed yet.
specification = importlib.util.spec_from_file_location("kernels", PACKAGE / "build.py")
kernels = importlib.util.module_from_spec(specification)
specification.loader.exec_module(kernels)


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        folder = kernels.BUILT
        if not self.editable_mode:
            folder = Path(self.build_lib, PACKAGE, folder.name)
        if WANTED:
            # If this fails, cnnlab still works on plain NumPy, and each run gives the reason.
            kernels.build(kernels.instruction_sets(), kernels.SOURCE, folder)
            return
        for name in kernels.instruction_sets():
            reason = "CNNLAB_KERNELS was none when cnnlab was installed"
            kernels.leave_reason(reason, name, kernels.SOURCE, folder)


class ForOnePlatform(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """ctypes loads the libraries, so they are tied to a platform but to no version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        system = super().get_tag()[2]
        # A Mac's Python may be for both kinds of processor, but the libraries are for this one.
        return "py3", "none", system.replace("universal2", platform.machine())


setup(
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
    distclass=ForOnePlatform,
    setup_requires=kernels.requirements() if WANTED else [],
)
