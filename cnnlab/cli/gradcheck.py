"""cnnlab gradcheck"""

from argparse import Namespace

from cnnlab.checks import gradcheck
from cnnlab.cli.arguments import config_of, overrides
from cnnlab.model import Model
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.tables import table


def run(arguments: Namespace) -> None:
    exact = {"backend": "numpy", "precision": "fp64"}
    rows = gradcheck.check(Model.from_config(config_of(arguments), overrides(arguments) | exact))
    if not rows:
        raise InputError("no layer has trainable parameters, so there is no gradient to check.")
    cells = [
        [
            row.name,
            f"{row.backpropagation:.6e}",
            f"{row.finite_difference:.6e}",
            f"{row.error:.0e}",
            "ok" if row.passed else "WRONG",
        ]
        for row in rows
    ]
    print(table(["parameter", "backpropagation", "finite difference", "error", ""], cells))
    wrong = [row.name for row in rows if not row.passed]
    if wrong:
        raise RunError(
            f"{len(wrong)} of {len(rows)} gradients are wrong. Mistakes travel backward, so look "
            f"at the layer of {wrong[-1]}, and at those between it and the next right one."
        )
