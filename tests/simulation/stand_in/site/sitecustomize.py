"""Python runs this file at its start, if the folder is on PYTHONPATH.

It does nothing until something looks for CuPy, so a program such as pip runs as usual. Only a
hollow card loads CuPy at once.
"""

import os
import sys


class Trigger:
    """An import finder that finds nothing, but is asked first."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("cupy", "cupy_backends"):
            from tests.simulation.stand_in import wiring

            wiring.load_libraries()
            if name == "cupy_backends":
                wiring.redirect_cupy()


sys.meta_path.insert(0, Trigger)

if os.environ.get("STAND_IN_HOLLOW") == "1":
    from tests.simulation.stand_in import hollow

    hollow.install()
