"""Running without compilation, as in a debugger."""

import jax
import numpy as np
from helpers import (
    Identity,
    quiet,
)

import fitkit as fk


def test_the_model_sees_concrete_values_when_jit_is_disabled():
    seen = []

    class Nosy(Identity):
        def __call__(self, x):
            seen.append(float(x[0]))
            return super().__call__(x)

    with jax.disable_jit():
        model = fk.compile(Nosy(), loss="mse", ema=0.9, accumulate=2, precision="bfloat16")
        quiet(model, (np.arange(4.0), np.zeros(4)), batch_size=2, shuffle=False).fit(1)
        model.predict([7.0])
    assert seen[-3:] == [0, 2, 7]
