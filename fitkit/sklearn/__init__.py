"""scikit-learn estimators, of a network for tables or of your own Flax module. They need the `sklearn` extra."""

from fitkit import compat  # noqa: F401  # First, so that it can explain a JAX and a Flax that do not work together.
from fitkit.base.extras import import_optional

import_optional("sklearn", "sklearn")

from fitkit.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]

# A pickle names the module of its class, and only this one is public.
Classifier.__module__ = Regressor.__module__ = __name__
