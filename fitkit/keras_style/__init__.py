"""`model.fit(x, y)` and `model.evaluate(x, y)`, with the arguments that Keras gives them.

- `fit_method`: the method `fit`, as a few lines over a trainer.
- `sets`: its arguments about data, as a training set and a validation set.
- `class_weights`: its argument `class_weight`.
- `scores`: what `evaluate` returns.
"""
