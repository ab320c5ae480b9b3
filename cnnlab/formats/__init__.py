"""Files of weights: cnnlab's own, PyTorch's, and those on the Hugging Face Hub."""
