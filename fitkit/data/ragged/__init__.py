"""Rows of different lengths, such as sentences or recordings.

- `array`: `Ragged`, which holds such rows one after the other, with no padding.
- `padding`: padding a batch of them, and what tells the step which positions are real.
- `buckets`: the few lengths that batches are padded to, and which rows share a batch.
- `outputs`: which of a model's outputs have an entry for each position, and cutting those back.
"""
