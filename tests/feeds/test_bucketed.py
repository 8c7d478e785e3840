"""Training, scoring and predicting on rows of different lengths, against the same maths on each row alone."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import fitkit as fk

GENERATOR = np.random.default_rng(0)
TOKENS = [GENERATOR.integers(1, 9, length) for length in GENERATOR.permutation([2, 3, 4, 4, 7, 9, 11, 12] * 2)]
TAGS = [row % 4 for row in TOKENS]
TABLE = GENERATOR.normal(size=(9, 4)).astype(np.float32)
LABELS = np.array([row[0] % 4 for row in TOKENS])


class Tagger(nnx.Module):
    """It has as many classes as the shortest bucket has positions."""

    def __init__(self):
        self.table = nnx.Param(jnp.array(TABLE))

    def __call__(self, tokens):
        return jnp.take(self.table[...], tokens, axis=0)


class MaskedMean(Tagger):
    def __call__(self, tokens, mask):
        return super().__call__(tokens).mean(1, where=mask[..., None])


class PlainMean(Tagger):
    def __call__(self, tokens):
        return super().__call__(tokens).mean(1)


class Causal(Tagger):
    def __call__(self, tokens):
        return super().__call__(tokens).cumsum(1)


def mean_over_tokens(tokens, tags):
    logits = TABLE[np.concatenate(tokens)]
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), np.concatenate(tags)])


def own_loss(logits, tags):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tags)


def own_objective(module, batch):
    return own_loss(module(batch.x), batch.y)


FORMS = [{"loss": "cross_entropy"}, {"loss": own_loss}, {"objective": own_objective}]
SLOW_FORMS = [pytest.param(form, marks=pytest.mark.slow) for form in FORMS[1:]]


def table_after(data, *, callbacks=(), **options):
    model = fk.compile(Tagger(), loss="cross_entropy", optimizer="sgd", lr=0.5)
    trainer = fk.Trainer(model, data, batch_size=4, progress=False, **options)
    trainer.fit(2, callbacks=callbacks)
    return np.asarray(model.module.table[...])


@pytest.mark.parametrize("form", FORMS)
def test_every_real_position_counts_once_in_the_loss(form):
    scores = fk.compile(Tagger(), **form).evaluate((TOKENS, TAGS), batch_size=4)
    assert scores["loss"] == pytest.approx(mean_over_tokens(TOKENS, TAGS), rel=1e-5)


@pytest.mark.parametrize("form", [FORMS[0], *SLOW_FORMS])
def test_an_accumulated_step_follows_the_gradient_of_the_mean_over_tokens(form):
    model = fk.compile(Tagger(), **form, optimizer=optax.sgd(1.0), accumulate=4)
    fk.Trainer(model, (TOKENS, TAGS), batch_size=4).fit(1)
    shares = np.bincount(np.concatenate(TOKENS), minlength=9) / sum(map(len, TOKENS))
    probabilities = np.exp(TABLE) / np.exp(TABLE).sum(1, keepdims=True)
    gradient = shares[:, None] * (probabilities - np.eye(4)[np.arange(9) % 4])
    np.testing.assert_allclose(model.module.table[...], TABLE - gradient, atol=1e-6)


@pytest.mark.slow
def test_metrics_count_real_positions_by_their_rows_weights():
    weights = np.arange(16.0)
    whole_set = fk.metrics.from_numpy(lambda y, guess, sample_weight: np.average(y == guess, weights=sample_weight))
    model = fk.compile(Tagger(), loss="cross_entropy", metrics=["accuracy", whole_set])
    scores = model.evaluate(fk.Dataset(TOKENS, TAGS, weights=weights), batch_size=4)
    is_right = TABLE[np.concatenate(TOKENS)].argmax(-1) == np.concatenate(TAGS)
    expected = np.average(is_right, weights=np.repeat(weights, list(map(len, TOKENS))))
    assert [scores["accuracy"], scores[whole_set.name]] == pytest.approx([expected, expected])


@pytest.mark.slow
def test_a_loss_that_shifts_the_rows_counts_the_shorter_rows():
    model = fk.compile(Tagger(), loss=lambda logits, tags: own_loss(logits[:, :-1], tags[:, 1:]))
    expected = mean_over_tokens([row[:-1] for row in TOKENS], [row[1:] for row in TAGS])
    assert model.evaluate((TOKENS, TAGS))["loss"] == pytest.approx(expected, rel=1e-5)


def test_outputs_for_each_position_are_cut_back_in_the_datas_order():
    outputs = fk.compile(Causal(), loss="cross_entropy").predict(TOKENS, batch_size=4)
    for row, tokens in zip(outputs, TOKENS, strict=True):
        np.testing.assert_allclose(row, TABLE[tokens].cumsum(0), atol=1e-5)


def test_an_output_as_wide_as_a_bucket_is_not_taken_for_positions():
    predictions = fk.compile(MaskedMean(), loss="cross_entropy").get_preds((TOKENS, LABELS), batch_size=4)
    np.testing.assert_allclose(predictions.outputs, [TABLE[row].mean(0) for row in TOKENS], atol=1e-6)


def test_a_model_that_needs_a_mask_takes_rows_of_one_length():
    outputs = fk.compile(MaskedMean(), loss="cross_entropy").predict([[1, 2, 3]])
    np.testing.assert_allclose(outputs, [TABLE[1:4].mean(0)], atol=1e-6)


def test_predictions_of_text_tags_are_scored_by_position_and_can_be_saved(tmp_path):
    names = np.array(list("abcd"))
    tags = [names[row].tolist() for row in TAGS]
    fk.compile(Tagger(), loss="cross_entropy").get_preds((TOKENS, tags), batch_size=4).save(tmp_path / "p.npz")
    predictions = fk.Predictions.load(tmp_path / "p.npz")
    assert predictions.targets.tolist() == tags
    assert predictions.decoded.tolist() == [names[TABLE[row].argmax(-1)].tolist() for row in TOKENS]
    assert predictions.confusion_matrix().sum() == sum(map(len, TOKENS))
    assert predictions.score("loss") == pytest.approx(mean_over_tokens(TOKENS, TAGS), rel=1e-5)


@pytest.mark.slow
def test_inputs_of_other_lengths_have_masks_of_their_own():
    class Translator(linen.Module):
        @linen.compact
        def __call__(self, source, target, source_mask, target_mask):
            scale = self.param("scale", linen.initializers.ones, ())
            return scale * source_mask.sum(1, keepdims=True) * target_mask

    targets = TOKENS[::-1]
    outputs = fk.compile(Translator(), loss="mse").predict({"source": TOKENS, "target": targets})
    assert [row.tolist() for row in outputs] == [[len(a)] * len(b) for a, b in zip(TOKENS, targets, strict=True)]


def test_pooling_without_a_mask_is_told_before_the_first_step():
    model = fk.compile(PlainMean(), loss="cross_entropy")
    with pytest.raises(fk.FitWarning, match="argument named mask"):
        fk.Trainer(model, (TOKENS, LABELS)).fit(1)
    np.testing.assert_array_equal(model.module.table[...], TABLE)


def test_a_loss_that_averages_over_the_padding_is_told():
    with pytest.warns(fk.FitWarning, match="value for each position"):
        fk.compile(Tagger(), loss=lambda logits, tags: own_loss(logits, tags).mean(1)).evaluate((TOKENS, TAGS))


def test_tags_of_another_length_than_their_tokens_are_refused_by_row():
    with pytest.raises(fk.ShapeError, match="Row 15 has"):
        fk.compile(Tagger(), loss="cross_entropy").evaluate((TOKENS, [*TAGS[:-1], TAGS[-1][1:]]))


@pytest.mark.slow
def test_a_source_and_single_steps_give_the_same_bits():
    expected = table_after((TOKENS, TAGS))
    source = fk.Dataset.from_source(list(zip(TOKENS, TAGS, strict=True)))
    np.testing.assert_array_equal(table_after(source, steps_per_call=1), expected)


@pytest.mark.slow
def test_a_fit_resumes_in_mid_epoch_bit_for_bit(tmp_path):
    class Crash(fk.Callback):
        every_steps = 3
        is_armed = True

        def on_interval(self, run):
            if self.is_armed and run.step == 6:
                raise RuntimeError("crash")

    crash = Crash()
    options = {"directory": tmp_path, "if_exists": "resume", "callbacks": [crash, fk.Checkpoint(every_steps=1)]}
    with pytest.raises(Exception, match="crash"):
        table_after((TOKENS, TAGS), **options)
    crash.is_armed = False
    np.testing.assert_array_equal(table_after((TOKENS, TAGS), **options), table_after((TOKENS, TAGS)))
