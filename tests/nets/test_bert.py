"""`Bert` with random weights. test_bert_pretrained.py compares it with PyTorch."""

import jax
import numpy as np
import pytest
from flax import nnx

import fitkit as fk
from fitkit.nets import Bert

ROWS = [[1, 5, 8], [2, 7], [1, 9, 9, 4], [2, 6, 3]]
IDS = np.array([row + [0] * (4 - len(row)) for row in ROWS])
MASK = (IDS != 0).astype(int)
LABELS = np.array([0, 1, 0, 1])


def tiny(classes=2, **settings):
    net = Bert(10, classes, width=8, depth=1, heads=2, max_positions=6, rngs=nnx.Rngs(0), **settings)
    net.eval()
    return net


def arrays(net):
    return {
        ".".join(map(str, path)): np.array(leaf[...]) for path, leaf in nnx.to_flat_state(nnx.state(net, nnx.Param))
    }


def run(net, *inputs):
    return np.asarray(nnx.jit(lambda net, *inputs: net(*inputs))(net, *inputs))


@pytest.fixture(scope="module")
def net():
    return tiny(padding_id=0)


def test_rows_of_different_lengths_give_the_outputs_of_padded_rows(net):
    predicted = fk.compile(net, loss="cross_entropy").predict({"input_ids": ROWS})
    np.testing.assert_allclose(predicted, run(net, np.where(MASK, IDS, 3), MASK), atol=1e-6)


def test_with_no_mask_the_padding_id_counts_as_padding_only_at_the_end_of_a_row(net):
    ids = np.where(IDS == 1, 0, IDS)
    np.testing.assert_allclose(run(net, ids), run(net, ids, MASK), atol=1e-6)


def test_a_row_beyond_the_position_table_is_refused(net):
    with pytest.raises(fk.ShapeError, match=r"7 positions.* only 6.*max_length=6"):
        net(np.ones((1, 7), int))


@pytest.mark.parametrize("stray", [10, -1])
def test_an_id_outside_the_vocabulary_is_refused_in_a_plain_call_and_gives_nan_when_compiled(net, stray):
    ids = np.where(IDS == 7, stray, IDS)
    with pytest.raises(fk.DataError, match=f"input_ids has the id {stray}, .* 0 to 9"):
        net(ids, MASK)
    assert np.isnan(run(net, ids, MASK)).any(axis=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("x", [{"input_ids": [*ROWS[:3], [10]]}, {"input_ids": IDS, "token_type_ids": MASK * 2}])
def test_an_id_beyond_its_table_is_refused_before_step_1_and_before_predicting(net, x):
    model = fk.compile(net, loss="cross_entropy")
    with pytest.raises(fk.DataError, match="embedding holds the ids 0 to"):
        fk.Trainer(model, (x, LABELS)).fit(1)
    with pytest.raises(fk.DataError, match="embedding holds the ids 0 to"):
        model.predict(x)


@pytest.mark.slow
def test_a_fit_that_meets_a_negative_id_names_it():
    trainer = fk.Trainer(fk.compile(tiny(), loss="cross_entropy"), (np.where(IDS == 7, -1, IDS), LABELS))
    with pytest.warns(fk.FitWarning, match="id -1"), pytest.raises(fk.NonFiniteLossError, match="has the id -1"):
        trainer.fit(1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [((IDS[0],), "a list of texts"), ((IDS / 1,), "integer ids"), ((IDS, MASK[:1]), "attention_mask has the shape")],
)
def test_inputs_of_the_wrong_form_are_refused(net, inputs, message):
    with pytest.raises(fk.DataError, match=message):
        net(*inputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 5}, "multiple of heads"),
        ({"pooling": "max"}, "Unknown pooling"),
        ({"lora_rank": 0}, "lora_rank is 0"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Bert(10, rngs=nnx.Rngs(0), **settings)


def test_lora_trains_only_the_adapters_and_the_head_and_their_file_restores_the_model(net, tmp_path):
    tuned = tiny(lora_rank=2)
    before = arrays(tuned)
    assert {name for name in before if ".lora." not in name} == arrays(net).keys()

    adapter = [nnx.LoRAParam, "head"]
    model = fk.compile(tuned, loss="cross_entropy", trainable=adapter)
    fk.Trainer(model, ({"input_ids": IDS, "attention_mask": MASK}, LABELS)).fit(2, lr=0.1)
    after = arrays(tuned)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if ".lora." in name or name.startswith("head.")}

    model.save(tmp_path / "adapter.safetensors", only=adapter)
    fresh = tiny(lora_rank=2)
    fk.compile(fresh, loss="cross_entropy").load(tmp_path / "adapter.safetensors", only=adapter)
    jax.tree.map(np.testing.assert_array_equal, arrays(fresh), after)
