"""Faster equivalents of the operations that XLA's CPU back end runs slowly."""
