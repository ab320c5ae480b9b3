"""What a test does when something that it needs is absent."""

import os

import pytest


def missing(reason):
    """Skip; or fail where CNNLAB_TEST_ALL=1 promises PyTorch, g++, NVRTC and the real CIFAR-10."""
    if os.environ.get("CNNLAB_TEST_ALL") == "1":
        pytest.fail(f"CNNLAB_TEST_ALL=1, but {reason}", pytrace=False)
    pytest.skip(reason)
