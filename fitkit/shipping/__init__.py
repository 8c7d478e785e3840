"""Handing a model over: joining several models into one, writing exports, and opening them again."""
