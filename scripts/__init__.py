"""Without this file, an installed package called `scripts` would be imported instead."""
