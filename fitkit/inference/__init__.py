"""Everything that runs a model without training it."""
