"""Folders of images, for `Dataset.from_folder`.

- `listing`: which files are images, and the class of each.
- `decoding`: from a file to its pixels, with Pillow.
- `folder_dataset`: the dataset, which checks its files before it first reads any.
"""
