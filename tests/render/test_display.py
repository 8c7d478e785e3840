import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import Net, blobs, quiet

import fitkit as fk
from fitkit.history import add_steps
from fitkit.render.svg import loss_chart
from fitkit.render.thinning import spikes


def test_objects_show_briefly_and_keep_labels_as_text():
    x, y = blobs(3000)
    data = fk.Dataset(x, np.array(["<b>", "$x$", "\x1b[2J&"])[y])
    trainer = quiet(fk.compile(Net(), loss="cross_entropy"), data, data[:50], batch_size=1000)
    result, predictions = trainer.fit(100), trainer.get_preds(data)
    named = [data, trainer.model, trainer, predictions, predictions.report(), trainer.evaluate_all({"<b>$x$": data})]
    for thing in (*named, result, result.history, fk.History(), trainer.evaluate()):
        html, text = thing._repr_html_(), repr(thing)
        words = "".join(ElementTree.fromstring(html).itertext())
        assert ("<b>" in words and "$x$" in words) == any(thing is other for other in named)
        assert not re.search(r"\$x\$|\x1b", html)
        assert "\x1b" not in text
        assert len(html) < 3000
        assert len(text.splitlines()) <= 15
    assert f"{min(result.history['val_loss']):.4f}" in repr(result)


@pytest.mark.parametrize(
    "losses", [[1.0], [0.0, 0.0], [-3, 2], [1e-30, 1e30], [np.nan, np.inf, 1], np.linspace(1, 2, 10**6), [1e9, 1e9]]
)
def test_any_losses_give_a_small_valid_chart(losses):
    history = fk.History()
    add_steps(history, losses, losses)
    chart = loss_chart(history, len(losses), (0, 1), None)
    assert ElementTree.fromstring(chart).tag.endswith("svg")
    assert not re.search("nan|inf", chart)
    assert len(chart) < 6000


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_the_extremes(seed):
    generator = np.random.default_rng(seed)
    values = generator.standard_cauchy(generator.integers(2, 5000))
    values[generator.integers(len(values))] = np.nan
    kept = spikes(values, 100)
    assert {0, len(values) - 1, np.nanargmax(values), np.nanargmin(values)} <= set(kept)
    assert len(kept) <= 102
