"""Models with several inputs and outputs, where each output has its own loss and metrics."""

import numpy as np
import pytest
from helpers import Identity, blobs, quiet
from scipy.special import log_softmax
from sklearn import metrics as sk

import fitkit as fk

X, Y = blobs(40)
SIZE, PRICE, WEIGHTS = np.random.default_rng(0).random((3, 40))

KIND_LOSS = np.average(-log_softmax(X[:, :3], 1)[np.arange(40), Y], weights=WEIGHTS * np.where(Y == 1, 3, 1))
PRICE_LOSS = sk.mean_absolute_error(PRICE, SIZE, sample_weight=WEIGHTS)
TOTAL_LOSS = KIND_LOSS + 0.5 * PRICE_LOSS


class Pair(Identity):
    def __call__(self, scores, size):
        return {"kind": super().__call__(scores), "price": size[:, None], "spare": size}


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """A trainer after one epoch. It validates on its training set."""
    inputs = {"scores": X[:, :3], "size": SIZE}
    targets = {"kind": np.array([*"abc"])[Y], "price": PRICE}
    data = fk.Dataset(inputs, targets, weights=WEIGHTS)
    model = fk.compile(
        Pair(),
        loss={"kind": fk.losses.CrossEntropy(class_weight={"b": 3}), "price": "mae"},
        loss_weights={"price": 0.5},
        metrics={"kind": ["f1", "auroc"], "price": "r2"},
    )
    trainer = quiet(model, data, data, batch_size=7, directory=tmp_path_factory.mktemp("run"))
    trainer.fit(1)
    return trainer


def test_each_output_has_its_own_scores(trainer):
    expected = {
        "loss": TOTAL_LOSS,
        "kind_loss": KIND_LOSS,
        "kind_f1": sk.f1_score(Y, X[:, :3].argmax(1), average="macro", sample_weight=WEIGHTS),
        "price_loss": PRICE_LOSS,
        "price_r2": sk.r2_score(PRICE, SIZE, sample_weight=WEIGHTS),
    }
    for key, value in expected.items():
        assert [*trainer.history[key], *trainer.history[f"val_{key}"]] == pytest.approx([value] * 2, 1e-5)


@pytest.mark.parametrize("metrics", [(["mae"], ["r2"]), ("mae", "r2"), [["mae"], "r2"]])
def test_a_tuple_of_metrics_goes_with_a_tuple_of_losses(metrics):
    model = fk.compile(Identity(), loss=("mse", "mse"), metrics=metrics, forward=lambda module, x, train: (x, 2 * x))
    scores = model.evaluate((SIZE, (PRICE, WEIGHTS)))
    assert set(scores) == {"loss", "output_0_loss", "output_1_loss", "output_0_mae", "output_1_r2"}
    assert scores["output_0_mae"] == pytest.approx(sk.mean_absolute_error(PRICE, SIZE), 1e-5)
    assert scores["output_1_r2"] == pytest.approx(sk.r2_score(WEIGHTS, 2 * SIZE), 1e-5)


def test_metrics_for_too_few_outputs_are_refused():
    with pytest.raises(ValueError, match=r"2 losses.*\[\] for none"):
        fk.compile(Identity(), loss=("mse", "mse"), metrics=(["mae"],))


def test_saved_predictions_keep_every_output(trainer, tmp_path):
    trainer.model.get_preds(trainer.valid_data, with_x=True).top_losses(40).save(tmp_path / "p")
    predictions = fk.Predictions.load(tmp_path / "p")
    assert predictions.score("loss") == pytest.approx(TOTAL_LOSS, 1e-5)
    assert predictions.output("kind").score("loss") == pytest.approx(KIND_LOSS, 1e-5)
    assert predictions.output("kind").score("auroc") == pytest.approx(trainer.history["val_kind_auroc"][0])
    assert predictions.to_pandas().sort_index()["price_target"].tolist() == PRICE.tolist()
    assert "kind" in repr(predictions)


def test_an_output_decodes_to_its_own_labels(trainer):
    assert set(trainer.model.get_preds(trainer.valid_data.x).decoded["kind"]) == {"a", "b", "c"}


def test_an_input_that_an_output_ignores_has_no_importance_for_it(trainer):
    importance = trainer.model.permutation_importance(trainer.valid_data, metric="price_r2", repeats=1)
    assert importance["x['scores'] 0"] == 0


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"loss": "mse"}, (X, Y), "Give a loss and metrics for each output"),
        ({"loss": {"prize": "mse"}}, (X, Y), "name 'prize'"),
        ({"loss": {"price": "mse"}}, {"scores": X, "area": Y}, "forward="),
        ({"loss": {"price": "mse", "spare": "mse"}, "metrics": ["mae"]}, (X, Y), "for each output"),
    ],
)
def test_mismatched_names_are_refused(options, x, message):
    with pytest.raises(fk.ShapeError, match=message):
        quiet(fk.compile(Pair(), **options), (x, Y)).fit(1)


@pytest.fixture(scope="module")
def custom_forward():
    """A trainer whose model has a `forward` and whose data has no targets, and each `train` that `forward` got."""
    modes = []

    def forward(module, x, train):
        modes.append(train)
        return module(x["u"], x["v"])

    def loss(outputs, _):
        return (outputs["price"] - outputs["spare"] + 1) ** 2 + 0 * outputs["kind"].sum(1)

    model = fk.compile(Pair(), loss=loss, forward=forward)
    data = fk.Dataset({"u": X, "v": X[:, 0]})
    trainer = quiet(model, data, data)
    trainer.fit(1)
    return trainer, modes


def test_forward_is_told_the_mode(custom_forward):
    _, modes = custom_forward
    assert set(modes) == {True, False}


def test_outputs_that_differ_by_a_trailing_axis_are_aligned_for_the_loss(custom_forward):
    trainer, _ = custom_forward
    assert trainer.history["val_loss"] == pytest.approx([1])


def test_a_loss_without_targets_gives_a_loss_per_row(custom_forward):
    trainer, _ = custom_forward
    assert trainer.model.get_preds(trainer.valid_data).losses.shape == (40,)
