"""Datasets and streams: converting and checking a user's data, encoding its labels, and cutting it into batches."""
