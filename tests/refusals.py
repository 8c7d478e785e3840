"""A check that tests of bad data share."""

import pytest
from helpers import quiet, same_bits, weights_of

import fitkit as fk


def refused(net, loss, train, valid=None, kind=fk.DataError):
    """Check that a fit raises before step 1 and leaves the module untouched, and return the message."""
    before = weights_of(net)
    trainer = quiet(fk.compile(net, loss=loss), train, valid)
    with pytest.raises(kind) as caught:
        trainer.fit(1)
    assert same_bits(before, weights_of(net))
    assert trainer.state.step == 0
    return str(caught.value)
