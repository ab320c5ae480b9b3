"""Where samples come from: a class for each value of `data.name`."""
