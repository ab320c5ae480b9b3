"""Image files: finding them, decoding them, fitting them to a model, and keeping the result."""
