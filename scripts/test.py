"""Installs cnnlab in .venv-test and runs the tests. Arguments go to pytest.

--quick takes under a minute: it runs only the fast tests of the NumPy side.
Tests that need PyTorch, g++, NVRTC, a GPU or the real CIFAR-10 skip without it, saying why.
"""

import os
import sys

from environment import ROOT, cuda_extra, hand_over, prepare

python = prepare(".venv-test", "test", cuda_extra())
os.chdir(ROOT)
workers = ["--numprocesses", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
hand_over(python, "-m", "pytest", "--quiet", *workers, *sys.argv[1:])
