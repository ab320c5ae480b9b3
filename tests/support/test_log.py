"""Messages go through logging, and a program's own set-up does not lose them."""

import logging

import pytest

from cnnlab.support.log import tell, warn


@pytest.fixture
def logger():
    logger = logging.getLogger("cnnlab")
    yield logger
    logger.setLevel(logging.INFO)


def test_its_level_silences_progress_but_not_warnings(logger, capsys):
    tell("100% done")
    logger.setLevel(logging.WARNING)
    tell("epoch 2"), warn("note")
    assert capsys.readouterr().err == "100% done\nnote\n"


def test_they_outlast_a_configuration_that_does_not_name_cnnlab(logger, capsys):
    logger.disabled = True  # as logging.config.dictConfig({"version": 1}) leaves it
    warn("note")
    assert capsys.readouterr().err == "note\n"
