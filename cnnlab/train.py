"""python -m cnnlab.train --config FILE_OR_NAME"""

import sys

from cnnlab.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
