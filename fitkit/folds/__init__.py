"""Cross-validation.

- `cross_validation`: the public function, which joins the other parts.
- `splitting`: the rows of each fold.
- `workers`: running the folds side by side, and stopping them together.
- `supervision`: what the folds share, and what each one's trainers answer to.
- `leaks`: noticing that a fold has learned from its own validation rows.
- `scoring`: a fitted trainer's scores and predictions on its fold.
- `joining`: the folds' predictions as one.
- `display`: the one progress display.
- `result`: what the user gets.
"""
