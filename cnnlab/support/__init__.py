"""What every other package builds on: errors, options, randomness, files and the machine."""
