"""A trainer's state and a model's config as versioned JSON."""

import json

import pytest
from helpers import net_trainer

import fitkit as fk


@pytest.fixture
def config():
    return net_trainer().model.config


def test_the_state_comes_back_from_strict_json():
    trainer = net_trainer()
    for _ in range(2):
        text = trainer.state.to_json()
        json.loads(text, parse_constant=pytest.fail)
        assert fk.TrainerState.from_json(text) == trainer.state
        trainer.fit(1)


def test_the_config_has_the_defaults_filled_in(config):
    assert config == fk.Config("cross_entropy", "adamw", ("accuracy",), 0.01, 0.01, None)


def test_the_config_comes_back_from_json(config):
    assert fk.Config.from_json(config.to_json()) == config


def test_a_newer_version_is_refused(config):
    with pytest.raises(ValueError, match="Upgrade"):
        fk.Config.from_json(config.to_json().replace('"version": 1', '"version": 2'))


def test_a_document_of_another_kind_is_refused(config):
    with pytest.raises(ValueError, match=r"fitkit\.state"):
        fk.TrainerState.from_json(config.to_json())
