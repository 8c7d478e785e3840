"""Datasets and streams: converting and checking a user's data, encoding its labels, and cutting it into batches.

- `dataset`: rows held as arrays. `source_dataset` reads them by index when they are needed.
- `stream`: a user's own loader, which `stream_reader` reads and resumes.
- `arrays`, `frames` and `memmap`: converting and checking each kind of input.
- `columns`: matching tables by name. `class_names` and `splitting` look at the classes in the labels.
- `encoder`: from a user's data to the `Rows` that a step takes, which are in `batch`. `labels` encodes the classes.
- `loader_protocols`: how the loaders of PyTorch, Hugging Face and Keras are read, and told of the epochs.
- `images`: folders of images.
- `ragged`: rows of different lengths, with their padding and their buckets.
- `sets`: sets of different sizes in one piece of data, for an objective.
- `batching`: the arithmetic of cutting an epoch into batches. The next batch is chosen in `feeds/order.py`.
"""
