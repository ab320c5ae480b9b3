"""Data sets: a file for each source, and source.py, which picks one as a config asks."""
