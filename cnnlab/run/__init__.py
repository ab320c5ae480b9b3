"""A config's run: its data, its folder and its result. Also sweeps and fine-tuning."""
