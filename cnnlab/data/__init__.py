"""Data sets: where samples come from, and how they reach a network in batches."""
