"""Flax models as scikit-learn estimators. They need the `sklearn` extra."""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from fitkit import compat  # noqa: F401  # First, so that it can explain a JAX and a Flax that do not work together.

# isort: split
import numpy as np
import optax
from numpy.typing import ArrayLike

from fitkit.adapters.base import ModelAdapter, Module
from fitkit.adapters.nnx import make_rngs
from fitkit.adapters.nnx_layers import layers_with_params, parameters_of
from fitkit.base.extras import import_optional
from fitkit.base.tasks import probabilities
from fitkit.data.dataset import Dataset
from fitkit.errors import warn
from fitkit.losses.base import Loss
from fitkit.losses.classification import LabelledWeights
from fitkit.model import CompiledModel, compile, parts_of
from fitkit.parallel.arrays import to_host
from fitkit.records.results import FitResult
from fitkit.step.optimizers.optimizer import DEFAULT_LR
from fitkit.trainer import Trainer

import_optional("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import Tags, check_array, check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

# What scikit-learn's validation lets through: rows of any shape, such as images, in either width of float.
_ACCEPTED_INPUTS: dict[str, Any] = {"allow_nd": True, "dtype": [np.float64, np.float32]}
_BUILD_PARAMS_PREFIX = "build_params__"
_NAMES_FOR_OUTPUTS = ("n_classes", "num_classes", "n_outputs", "num_outputs")
# Outputs stop at 0 if none of this many is negative, and a quarter are below this share of the largest.
_LEAST_TELLING_OUTPUTS = 20
_NEARLY_ZERO = 0.05
# Rows of weight 0 that widen the targets' spread by this factor hold fillers, such as -999.
_FILLER_FACTOR = 3

# The layers that estimators have trained, by their ids.
_trained_layers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class _Estimator(BaseEstimator):
    """What the two estimators share. Pickles hold the names of the attributes, so those must stay as they are."""

    _default_loss: str
    _takes_integers = False
    allow: str | tuple[str, ...] | list[str] = ()  # Pickles from the first release lack it.

    def __init__(
        self,
        build: Callable[..., Module],
        *,
        build_params: dict[str, Any] | None = None,
        epochs: int = 50,
        lr: float = 1e-2,
        batch_size: int = 32,
        optimizer: str | optax.GradientTransformation | Callable[..., optax.GradientTransformation] = "adamw",
        weight_decay: float | None = None,
        loss: str | Loss | Callable[..., Any] | None = None,
        patience: int | None = None,
        validation_fraction: float = 0.1,
        random_state: int | np.random.RandomState | None = 0,
        allow: str | tuple[str, ...] | list[str] = (),
    ) -> None:
        self.build = build
        self.build_params = build_params
        self.epochs = epochs
        self.lr = lr
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.weight_decay = weight_decay
        self.loss = loss
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.allow = allow

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's parameters by name.

        Args:
            deep: Whether to add each entry of `build_params`, under a name such as "build_params__width".
        """
        params = super().get_params(deep)
        if deep and isinstance(self.build_params, dict):
            params |= {_BUILD_PARAMS_PREFIX + name: value for name, value in self.build_params.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, and return this estimator.

        Args:
            **params: The values by name. A name such as "build_params__width" sets one entry of `build_params`.
        """
        nested = [name for name in params if name.startswith(_BUILD_PARAMS_PREFIX)]
        entries = {name.removeprefix(_BUILD_PARAMS_PREFIX): params.pop(name) for name in nested}
        super().set_params(**params)
        if entries:
            self.build_params = {**(self.build_params or {}), **entries}  # The old dict is the caller's.
        return self

    @contextmanager
    def _unchanged_if_refused(self) -> Iterator[None]:
        """Surround a fit, so that one which raises does not leave its classes or scales with the earlier model."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _fit_new_model(self, x: np.ndarray, y: np.ndarray, sample_weight: ArrayLike | None, output_count: int) -> Self:
        """Build a module with so many outputs, train it, and set `model_` and `history_`."""
        weights = None if sample_weight is None else _checked_weights(sample_weight, len(x))
        seed = int(check_random_state(self.random_state).randint(2**31))
        self._built_for = (x.shape[-1], output_count, seed)
        self._takes_integers = False
        model = self._new_model()
        _warn_if_trained_before(model.module)
        try:
            result = self._train(model, Dataset(x, y, weights=weights), seed)
        except (TypeError, ValueError, IndexError):
            # Whole numbers may be counts or ids. Only the module knows, and one that looks ids up refuses floats.
            if not _are_whole(x) or _accepts(self._new_model(), x):
                raise
            self._takes_integers = True
            model = self._new_model()
            result = self._train(model, Dataset(x.astype(np.int64), y, weights=weights), seed)
        self.model_ = model
        self.history_ = result.history
        return self

    def _train(self, model: CompiledModel, data: Dataset, seed: int) -> FitResult:
        if self.patience is not None:
            train, valid = data.split(self.validation_fraction, seed=seed, stratify=isinstance(self, ClassifierMixin))
            trainer = Trainer(model, train, valid, batch_size=self.batch_size, seed=seed, progress=False)
            return trainer.fit_with_early_stopping(self.epochs, self.patience)
        trainer = Trainer(model, data, batch_size=self.batch_size, seed=seed, progress=False)
        if model.config.lr is None:  # A ready Optax transformation has its own learning rate.
            return trainer.fit(self.epochs)
        return trainer.fit_one_cycle(self.epochs)

    def _new_model(self) -> CompiledModel:
        return compile(
            self._new_module(),
            loss=self._loss_by_class_index(),
            optimizer=self.optimizer,
            # An estimator always has a rate, and this is the one value that a ready transformation accepts.
            lr=DEFAULT_LR if self.lr == DEFAULT_LR else self.lr,
            weight_decay=self.weight_decay,
            allow=self.allow,
        )

    def _new_module(self) -> Module:
        """Call `build` with as many of the sizes and the random streams as it takes."""
        feature_count, output_count, seed = self._built_for
        keywords = dict(self.build_params or {})
        unfilled = [p for p in parameters_of(self.build) if p.name not in keywords]
        if any(parameter.name == "rngs" for parameter in unfilled):
            keywords["rngs"] = make_rngs(seed)
        required = [p.name for p in unfilled if p.name != "rngs" and _is_required_by_position(p)]
        takes_outputs_first = bool(required) and required[0] in _NAMES_FOR_OUTPUTS
        sizes = (output_count, feature_count) if takes_outputs_first else (feature_count, output_count)
        offered = (*sizes, make_rngs(seed))
        return self.build(*offered[: len(required)], **keywords)

    def _loss_by_class_index(self) -> str | Loss | Callable[..., Any]:
        """Return a copy of the loss. Where it names the user's labels, the copy goes by their places in `classes_`."""
        loss: Any = copy.copy(self.loss or self._default_loss)
        by_label = getattr(loss, "class_weight", None)
        if isinstance(by_label, dict):
            labels = self.classes_.tolist()
            if unknown := by_label.keys() - set(labels):
                raise ValueError(
                    f"class_weight names {sorted(unknown)}, but the classes are {labels}. Correct its keys."
                )
            loss.class_weight = [by_label.get(label, 1.0) for label in labels]
        elif isinstance(by_label, LabelledWeights):
            loss.class_weight = by_label.in_order(self.classes_.tolist())
        ignored = getattr(loss, "ignore_index", None)
        if ignored is not None and ignored in getattr(self, "classes_", np.empty(0)).tolist():
            loss.ignore_index = self.classes_.tolist().index(ignored)
        return loss

    def _outputs(self, x: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        inputs = validate_data(self, x, reset=False, **_ACCEPTED_INPUTS)
        if self._takes_integers:
            if not _are_whole(inputs):
                raise ValueError("X has fractions, but the module takes whole numbers, such as ids. Do not scale them.")
            inputs = inputs.astype(np.int64)
        return self.model_.predict(inputs)

    def _adapter(self) -> ModelAdapter:
        return parts_of(self.model_).adapter

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle or a copy holds. Compiled programs cannot be pickled, so the model is its arrays."""
        state = dict(super().__getstate__())
        if "model_" in state:
            adapter = self._adapter()
            state["model_"] = {name: to_host(array) for name, array in adapter.named_arrays().items()}
            state["_layout"] = adapter.layout()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            layout = self.__dict__.pop("_layout", None)  # The first release stored none.
            self.model_ = self._new_model()
            self._adapter().restore(state["model_"], "The estimator's state", layout=layout)


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that builds and trains a new Flax module at each `fit`.

    It trains by one cycle or, with `patience`, at a constant learning rate until the validation loss stalls.

    Args:
        build: A function `(n_features, n_classes, rngs)` that returns a module with a logit for each class. It may
            leave out `rngs`, or the two sizes.
        build_params: Further keyword arguments for `build`. A grid may name one, as in "build_params__width".
        epochs: The number of passes over the data. With `patience`, it is the most.
        lr: The learning rate at the peak of the cycle, or the constant one.
        batch_size: The number of rows in each step.
        optimizer: A name, a function of the learning rate, or an Optax transformation, as for `fk.compile`.
        weight_decay: The weight decay. None means 0.01 for "adamw" and 0 otherwise.
        loss: A loss, as for `fk.compile`. None means "cross_entropy". A dict of class weights goes by your labels.
        patience: The number of epochs without a better validation loss after which to stop. None holds no rows out.
        validation_fraction: The share of the rows that is held out if `patience` is given.
        random_state: The seed of the initial weights, the split and the order of the rows.
        allow: The names of warnings that are not to be given, as for `fk.compile`.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        model_: The trained `fk.CompiledModel`.
        history_: The `fk.History` of its fit.

    >>> from flax import nnx
    >>> def build(n_features, n_classes, rngs):
    ...     return nnx.Linear(n_features, n_classes, rngs=rngs)
    >>> classifier = Classifier(build, epochs=20, lr=0.5)
    >>> classifier.fit([[-1.0], [1.0]], ["low", "high"]).predict([[2.0]]).tolist()
    ['high']
    """

    _default_loss = "cross_entropy"

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new module, and return this estimator.

        Args:
            X: The inputs, with the features on the last axis.
            y: The label of each row.
            sample_weight: How much each row counts in the loss.
        """
        with self._unchanged_if_refused():
            x, labels = validate_data(self, X, y, **_ACCEPTED_INPUTS)
            check_classification_targets(labels)
            self.classes_, class_indices = np.unique(labels, return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError(f"y has only one class, {self.classes_[0]!r}, but a classifier needs at least two.")
            return self._fit_new_model(x, class_indices, sample_weight, len(self.classes_))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return, for each row of `X`, the probability of each of `classes_`.

        Args:
            X: The inputs, a row for each sample.
        """
        logits = self._outputs(X)
        if logits.size <= len(logits):  # A single logit is that of the second class against the first.
            second = logits.ravel()
            logits = np.stack([0 * second, second], axis=1)
        return probabilities("multiclass", logits[..., : len(self.classes_)])  # Further outputs stand for no label.

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable label for each row of `X`.

        Args:
            X: The inputs, a row for each sample.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that builds and trains a new Flax module at each `fit`.

    It trains by one cycle or, with `patience`, at a constant learning rate until the validation loss stalls. The
    module learns the targets standardised, and `predict` gives them in their own units.

    Args:
        build: A function `(n_features, n_outputs, rngs)` that returns a module. It may leave out `rngs`, or the two
            sizes.
        build_params: Further keyword arguments for `build`. A grid may name one, as in "build_params__width".
        epochs: The number of passes over the data. With `patience`, it is the most.
        lr: The learning rate at the peak of the cycle, or the constant one.
        batch_size: The number of rows in each step.
        optimizer: A name, a function of the learning rate, or an Optax transformation, as for `fk.compile`.
        weight_decay: The weight decay. None means 0.01 for "adamw" and 0 otherwise.
        loss: A loss, as for `fk.compile`. None means "mse".
        patience: The number of epochs without a better validation loss after which to stop. None holds no rows out.
        validation_fraction: The share of the rows that is held out if `patience` is given.
        random_state: The seed of the initial weights, the split and the order of the rows.
        allow: The names of warnings that are not to be given, as for `fk.compile`.

    Attributes:
        y_mean_: The mean of each target.
        y_scale_: The standard deviation of each target, or 1 if it is constant.
        model_: The trained `fk.CompiledModel`.
        history_: The `fk.History` of its fit.
    """

    _default_loss = "mse"

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new module, and return this estimator.

        Args:
            X: The inputs, with the features on the last axis.
            y: One target for each row, or a column for each of several.
            sample_weight: How much each row counts in the loss.
        """
        with self._unchanged_if_refused():
            x, targets = validate_data(self, X, y, multi_output=True, y_numeric=True, **_ACCEPTED_INPUTS)
            if targets.dtype == np.float16:  # Its squares would overflow.
                targets = targets.astype(np.float32)
            typical = _without_fillers(targets, sample_weight)
            deviation = typical.std(axis=0)
            self.y_mean_ = typical.mean(axis=0)
            self.y_scale_ = np.where(deviation > 0, deviation, 1)
            standardised = (targets - self.y_mean_) / self.y_scale_
            return self._fit_new_model(x, standardised, sample_weight, np.size(self.y_mean_))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the targets for each row of `X`, in the shape and units in which `fit` got them.

        Args:
            X: The inputs, a row for each sample.
        """
        outputs = self._outputs(X).reshape(-1, *np.shape(self.y_mean_))
        if _stop_at_zero(outputs):
            warn(
                "The module's outputs seem to stop at 0, as after a final relu, softplus or sigmoid. It learns the "
                "targets standardised, so it then cannot predict below their mean. End it with a plain layer."
            )
        return outputs * self.y_scale_ + self.y_mean_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _checked_weights(sample_weight: ArrayLike, row_count: int) -> np.ndarray:
    if np.isscalar(sample_weight):
        sample_weight = np.broadcast_to(sample_weight, row_count)
    weights = check_array(sample_weight, ensure_2d=False)
    if not weights.any():
        raise ValueError("Every sample weight is zero. At least one row must count.")
    return weights


def _without_fillers(targets: np.ndarray, sample_weight: ArrayLike | None) -> np.ndarray:
    """Return the targets, without those of weight 0 if they lie so far out that they would set the scale."""
    if sample_weight is None:
        return targets
    weights = _checked_weights(sample_weight, len(targets))
    if weights.size != len(targets):  # The dataset refuses them.
        return targets
    counted = targets[weights.ravel() != 0]
    return counted if np.any(targets.std(axis=0) > _FILLER_FACTOR * counted.std(axis=0)) else targets


def _stop_at_zero(outputs: np.ndarray) -> bool:
    if len(outputs) < _LEAST_TELLING_OUTPUTS or outputs.min() < 0:
        return False
    return bool(np.quantile(outputs, 0.25) < _NEARLY_ZERO * outputs.max())


def _warn_if_trained_before(module: Module) -> None:
    """Warn if a module that is about to be trained shares a layer with the module of an earlier fit."""
    own = {id(layer): layer for layer in layers_with_params(module)}
    if any(key in _trained_layers for key in own):
        warn(
            "build returned a layer that an earlier fit has trained, so the fits change each other, and the folds of "
            "a cross-validation have seen their test rows. Make the layer inside build, or use nnx.clone(layer) there."
        )
    _trained_layers.update(own)


def _are_whole(x: np.ndarray) -> bool:
    return bool(np.all(x == np.round(x)))


def _accepts(model: CompiledModel, x: np.ndarray) -> bool:
    try:
        model.summary(x[:2])
    except (TypeError, ValueError, IndexError):
        return False
    return True


def _is_required_by_position(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind < parameter.KEYWORD_ONLY
