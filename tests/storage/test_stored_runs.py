"""Runs and files that a release wrote resume or open, and reach the values that the release reached."""

import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, Net
from stored_runs import RUNS, LinenNet, Sower, X, Y, classifier, fine_tune, outcome_of, plain, stream_by_epoch

import fitkit as fk

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "stored").glob("*/files"))
OF_THIS_JAX = [path for path in RELEASES if path.name.endswith(jax.__version__)]
# Each run is quick on one stack's examples. Across stacks it compiles more.
EXAMPLES = [*(OF_THIS_JAX or RELEASES[:1])]
EXAMPLES += [pytest.param(path, marks=pytest.mark.slow) for path in RELEASES if path not in EXAMPLES]


def expected_of(release):
    return json.loads((release / "expected.json").read_text())


def copy_of(release, name, tmp_path):
    return shutil.copytree(release / name, tmp_path / name)


class TanhNet(Net):
    def __call__(self, x):
        return self.head(self.dropout(nnx.tanh(self.norm(self.first(x)))))


@pytest.mark.parametrize("release", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_releases_values(release, name, tmp_path):
    directory, trained = copy_of(release, name, tmp_path), []

    class Steps(fk.Callback):
        def on_steps(self, run, steps):
            if steps.split == "train":
                trained.append(steps.first)

    trainer = RUNS[name][0](directory, [Steps()])
    found, expected = outcome_of(trainer), expected_of(release)[name]
    assert trained[0] > 7
    assert found.keys() == expected.keys()
    # float16, and BatchNorm on two rows, magnify the rounding that differs between compilers' settings.
    tolerance = 5e-3 if name in ("ema and float16", "stream by epoch") else 1e-4
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=tolerance, atol=tolerance / 10, err_msg=key)
    assert fk.History.load(directory) == trainer.history


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_changed_activation_is_told_after_an_upgrade(release, tmp_path):
    message = "compute something else" if release in OF_THIS_JAX else "first step now has the loss"
    with pytest.warns(fk.FitWarning, match=message):
        plain(copy_of(release, "stop in validation", tmp_path), [], TanhNet(dropout=0.2))


def test_other_frozen_weights_are_told_after_an_upgrade(tmp_path):
    module = Net(dropout=0.2)
    module.first.kernel[...] *= 1.00002  # Too little to show in the first step's loss.
    with pytest.warns(fk.FitWarning, match="frozen weights 'first.kernel'"):
        fine_tune(copy_of(EXAMPLES[0], "fine_tune", tmp_path), [], module)


def test_a_changed_stream_is_told_after_an_upgrade(tmp_path):
    with pytest.warns(fk.FitWarning) as caught:
        stream_by_epoch(copy_of(EXAMPLES[0], "stream by epoch", tmp_path), [], scale=100)
    assert "other batches" in str(caught[-1].message)


def test_a_flipped_digit_in_a_log_without_checksums_is_told_and_mended(tmp_path):
    directory = copy_of(EXAMPLES[0], "stop in validation", tmp_path)
    log = directory / "events.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"step":2,"loss":1.', b'"step":2,"loss":3.'))
    with pytest.warns(fk.FitWarning, match="events.jsonl had damage"):
        trainer = plain(directory, [])
    assert fk.History.load(directory) == trainer.history


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
class TestFiles:
    @pytest.mark.parametrize(("name", "module"), [("linen", LinenNet), ("sower", Sower)])
    def test_a_saved_model_loads(self, release, name, module):
        model = classifier(module())
        model.load(release / "files" / f"{name}.safetensors")
        np.testing.assert_allclose(model.predict(X), expected_of(release)["files"][name], atol=1e-5)

    def test_predictions_and_an_export_hold_the_models_outputs(self, release):
        predictions = fk.Predictions.load(release / "files" / "two outputs.npz")
        for name in ("kind", "size"):
            assert predictions.output(name).outputs.tolist() == [
                pytest.approx(row, abs=1e-5) for row in expected_of(release)["files"][name]
            ]
        assert predictions.output("kind").targets.tolist() == Y.tolist()
        # The export holds the same model. JAX reads those of its own and older versions only.
        if jax.__version_info__ >= tuple(map(int, release.name.split("-")[-1].split("."))):
            function = jax.export.deserialize(bytearray((release / "files" / "two outputs.jax").read_bytes()))
            for name, outputs in function.call(X).items():
                np.testing.assert_allclose(outputs, predictions.output(name).outputs, atol=1e-5)

    @pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
    def test_pickled_estimators_predict(self, release):
        classifier, regressor = pickle.loads((release / "files" / "estimators.pickle").read_bytes())
        expected = expected_of(release)["files"]
        np.testing.assert_allclose(classifier.predict_proba(X), expected["classifier"], atol=1e-5)
        np.testing.assert_allclose(regressor.predict(X), expected["regressor"], atol=1e-5)
        assert classifier.history_["loss"] == expected["estimator's losses"]
