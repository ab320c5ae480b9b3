"""cnnlab compare"""

import json
from argparse import Namespace

from cnnlab.report.comparison import compare
from cnnlab.support.errors import InputError
from cnnlab.support.files import as_path


def run(arguments: Namespace) -> None:
    comparison = compare(arguments.runs)
    if arguments.output is not None:
        from cnnlab.report.comparison_page import write_comparison  # matplotlib loads slowly

        page = as_path(arguments.output)
        if page.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--output {page}: the page's name must end in .html.")
        write_comparison(comparison, page)
    print(json.dumps(comparison.as_dict(), indent=2, default=str) if arguments.json else comparison)
