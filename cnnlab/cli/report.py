"""cnnlab report"""

import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.report.record import read_record
from cnnlab.support.errors import Error, RunError


def run(arguments: Namespace) -> None:
    record = read_record(Path(arguments.run))
    if record.left_out:
        print(f"warning: {record.left_out}", file=sys.stderr)
    try:
        from cnnlab.report.page import write_report  # and with it matplotlib

        page = write_report(record)
    except Error:
        raise
    except Exception as error:
        raise RunError(f"the report cannot be drawn: {error!r}.") from error
    print(page)
