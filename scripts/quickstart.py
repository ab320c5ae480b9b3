"""Installs cnnlab in .venv and trains the 4-class CNN on generated shapes.

Arguments go to the trainer, so `python scripts/quickstart.py --config cnn4` trains on CIFAR-10.
"""

import re
import sys

from environment import cuda_extra, hand_over, prepare

arguments = sys.argv[1:]
# A later --config replaces this one. A run that is named in --resume has a config of its own.
names_a_run = re.search(r"(^| )--resume(=| [^-])", " ".join(arguments))
default = [] if names_a_run else ["--config", "shapes"]
hand_over(prepare(".venv", cuda_extra()), "-m", "cnnlab.train", *default, *arguments)
