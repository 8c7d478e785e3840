"""Fine-tuning: the head first, then the whole model."""

from helpers import (
    Tagger,
    blobs,
    quiet,
    weights_of,
)

import fitkit as fk

X, Y = blobs(50)


def test_fine_tuning_respects_what_was_frozen_or_slowed():
    net = Tagger()
    before = weights_of(net)
    model = fk.compile(net, loss="cross_entropy", trainable=["body", "head.bias"], lr_scales={"body.bias": 0})
    quiet(model, (X[:, :2], Y)).fine_tune(1, "head")
    assert [bool((old != new).any()) for old, new in zip(before, weights_of(net), strict=True)] == [0, 1, 1, 0]
