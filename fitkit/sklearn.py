"""Flax models as scikit-learn estimators. Needs the `sklearn` extra."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self

from fitkit import compat  # noqa: F401  # First, so that it can explain a JAX and a Flax that do not work together.

# isort: split
import numpy as np

from fitkit.adapters.nnx import make_rngs
from fitkit.base.extras import optional
from fitkit.base.tasks import probabilities
from fitkit.data.dataset import Dataset
from fitkit.model import CompiledModel, compile
from fitkit.parallel.arrays import to_host
from fitkit.trainer import Trainer

optional("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_ARRAYS: dict[str, Any] = {"allow_nd": True, "dtype": [np.float64, np.float32]}


class _Estimator(BaseEstimator):
    _default_loss: str

    def __init__(
        self,
        build: Callable[..., Any],
        *,
        build_params: dict[str, Any] | None = None,
        epochs: int = 50,
        lr: float = 1e-2,
        batch_size: int = 32,
        optimizer: Any = "adamw",
        weight_decay: float | None = None,
        loss: Any = None,
        patience: int | None = None,
        validation_fraction: float = 0.1,
        random_state: Any = 0,
    ) -> None:
        self.build, self.build_params = build, build_params
        self.epochs, self.lr, self.batch_size = epochs, lr, batch_size
        self.optimizer, self.weight_decay, self.loss = optimizer, weight_decay, loss
        self.patience, self.validation_fraction, self.random_state = patience, validation_fraction, random_state

    def _compiled(self) -> CompiledModel:
        features, outputs, seed = self._built_for
        more = self.build_params or {}
        wanted = [p for p in inspect.signature(self.build).parameters.values() if p.name not in more]
        takes_rngs = any(p.name == "rngs" for p in wanted)
        count = sum(p.default is p.empty and p.kind < p.KEYWORD_ONLY and p.name != "rngs" for p in wanted)
        given = (features, outputs, make_rngs(seed))[:count]
        module = self.build(*given, **more, **({"rngs": make_rngs(seed)} if takes_rngs else {}))
        settings = {"optimizer": self.optimizer, "lr": self.lr, "weight_decay": self.weight_decay}
        loss = copy.copy(self.loss or self._default_loss)
        if isinstance(by_label := getattr(loss, "class_weight", None), dict):
            labels = self.classes_.tolist()
            if unknown := by_label.keys() - set(labels):
                raise ValueError(
                    f"class_weight names {sorted(unknown)}, but the classes are {labels}. Correct its keys."
                )
            loss.class_weight = [by_label.get(label, 1.0) for label in labels]  # type: ignore[union-attr]
        return compile(module, loss=loss, **settings)

    def _train(self, x: np.ndarray, y: np.ndarray, sample_weight: Any, outputs: int) -> Self:
        if sample_weight is not None:
            sample_weight = check_array(
                np.broadcast_to(sample_weight, len(x)) if np.isscalar(sample_weight) else sample_weight, ensure_2d=False
            )
            if not sample_weight.any():
                raise ValueError("Every sample weight is zero. At least one row must count.")
        seed = int(check_random_state(self.random_state).randint(2**31))
        self._built_for = (x.shape[-1], outputs, seed)
        model, data = self._compiled(), Dataset(x, y, weights=sample_weight)
        options: dict[str, Any] = {"batch_size": self.batch_size, "seed": seed, "progress": False}
        if self.patience is not None:
            sets = data.split(self.validation_fraction, seed=seed, stratify=isinstance(self, ClassifierMixin))
            result = Trainer(model, *sets, **options).fit_with_early_stopping(self.epochs, self.patience)
        else:
            trainer = Trainer(model, data, **options)
            result = (trainer.fit if model.config.lr is None else trainer.fit_one_cycle)(self.epochs)
        self.model_, self.history_ = model, result.history
        return self

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self.model_.predict(validate_data(self, x, reset=False, **_ARRAYS))

    def __getstate__(self) -> dict[str, Any]:
        """For joblib's workers and `copy`: the weights as arrays, without the compiled programs."""
        state = dict(super().__getstate__())
        if "model_" in state:
            state["model_"] = {name: to_host(leaf) for name, leaf in self.model_._recipe.adapter.named_arrays().items()}
            state["_layout"] = self.model_._recipe.adapter.layout()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            layout = self.__dict__.pop("_layout", None)
            self.model_ = self._compiled()
            self.model_._recipe.adapter.restore(state["model_"], "The estimator's state", layout=layout)


class Classifier(ClassifierMixin, _Estimator):
    """`build(n_features, n_classes, rngs, **build_params)` returns a module that gives a logit for each class.

    It may leave out `rngs`, or the two sizes. Each `fit` builds a new module and trains it by one cycle that peaks at
    `lr`; with `patience`, at a constant rate until the loss on `validation_fraction` of the rows stalls. Afterwards
    `model_` is the compiled model, and `history_` its history.
    """

    _default_loss = "cross_entropy"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = validate_data(self, X, y, **_ARRAYS)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_[0]!r}, but a classifier needs at least two.")
        return self._train(x, numbers, sample_weight, len(self.classes_))

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._outputs(X)
        logits = logits if logits.size > len(logits) else np.stack([0 * logits.ravel(), logits.ravel()], 1)
        return probabilities("multiclass", logits)

    def predict(self, X: Any) -> np.ndarray:
        numbers = self.predict_proba(X).argmax(1)
        return self.classes_[numbers]


class Regressor(RegressorMixin, _Estimator):
    """As `Classifier`, with `build(n_features, n_outputs, rngs)`. The module learns the targets standardised."""

    _default_loss = "mse"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_ARRAYS)
        self.y_mean_, self.y_scale_ = y.mean(0), np.where(y.std(0) > 0, y.std(0), 1)
        return self._train(x, (y - self.y_mean_) / self.y_scale_, sample_weight, np.size(self.y_mean_))

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X).reshape(-1, *np.shape(self.y_mean_))
        return outputs * self.y_scale_ + self.y_mean_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
