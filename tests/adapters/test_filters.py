"""Choosing parameters that have more than one path."""

import numpy as np
import pytest
from flax import nnx
from helpers import Level, mean_output, quiet, zeros

import fitkit as fk
from fitkit.adapters import adapter_for


class Tied(nnx.Module):
    """The tied weight is 1 and has the gradient 2. NNX lists it as embed.weight."""

    def __init__(self, share="weight"):
        self.embed = Level(1.0)
        self.head = self.embed if share == "layer" else Level()
        self.head.weight = self.embed.weight
        self.other = Level(1.0)

    def __call__(self, x):
        return self.embed(x) + self.head(x) + self.other(x)


def after_one_step(net, **options):
    quiet(fk.compile(net, loss=mean_output, optimizer="sgd", lr=0.1, **options), zeros(2)).fit(1)
    return float(net.head.weight[...]), float(net.other.weight[...])


@pytest.mark.parametrize("share", ["weight", "layer"])
def test_a_tied_weight_trains_under_its_second_path(share):
    assert after_one_step(Tied(share), trainable="head") == pytest.approx((0.8, 1))


def test_a_tied_weight_gets_the_rate_of_its_second_path():
    assert after_one_step(Tied(), lr_scales={"head": 0.5}) == pytest.approx((0.9, 0.9))


def test_fine_tuning_counts_a_tied_weight_as_the_head():
    net = Tied()
    trainer = quiet(fk.compile(net, loss=mean_output, optimizer="sgd", trainable=("embed", "other")), zeros(2))
    trainer.fine_tune(2, "head", 0.1, head_epochs=2, body_scale=0)
    assert (np.sign(net.head.weight[...] - 1), net.other.weight[...]) == (-1, 1)


@pytest.mark.parametrize("path", ["embed", "head", nnx.PathContains("head"), ["head", "embed"]])
def test_a_negated_filter_leaves_out_a_tied_weight_by_either_path(path):
    assert adapter_for(Tied()).matching("trainable", nnx.Not(path)) == {("other", "weight")}


def test_a_weight_is_found_through_a_shared_layer_inside_a_shared_layer():
    net = Tied()
    net.twin = net.wrapper = Tied("layer")
    assert adapter_for(net).matching("trainable", "wrapper.head") == {("twin", "embed", "weight")}


def test_a_reference_to_the_parent_is_no_path_to_its_weights():
    net = Tied()
    net.other.parent = net
    assert adapter_for(net).matching("trainable", "other") == {("other", "weight")}
