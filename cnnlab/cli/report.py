"""cnnlab report"""

import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.report.plotting import import_matplotlib
from cnnlab.report.record import read_record
from cnnlab.support.errors import Error, RunError


def run(arguments: Namespace) -> None:
    record = read_record(Path(arguments.run))
    for notice in record.notices:
        print(f"warning: {notice}", file=sys.stderr)
    try:
        import_matplotlib()
        from cnnlab.report.page import write_report

        page = write_report(record)
    except Error:
        raise
    except Exception as error:
        raise RunError(f"the report cannot be drawn: {error!r}.") from error
    print(page)
