"""The command line: arguments and printing only.

arguments.py defines every verb's flags, and main.py runs the one that is chosen. The verb NAME is
the function `run_NAME`. Its module is imported only then, so that `--help` answers at once.
"""
