"""The command line: arguments and printing only.

arguments.py defines every verb's flags. Each verb is a module with a `run` function, imported only
when it is chosen, so that `--help` answers at once.
"""
