"""Scores beside the loss."""
