"""Finding the images in a folder and the class of each, without opening any."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fitkit.base.text import counted, short_list
from fitkit.data.class_names import stray_label
from fitkit.data.labels import Classes
from fitkit.errors import DataError, warn

# They are fixed, not asked of Pillow, so that a folder has the same rows on every machine.
_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"})
_TRAINING_WORDS = frozenset({"train", "training"})
_HELD_OUT_WORDS = frozenset({"test", "testing", "val", "valid", "validation", "dev", "eval"})
# Among many folders, such words belong to classes, as in "freight train" and "test tube".
_MOST_FOLDERS_BESIDE_SPLITS = 8
_FILES_SHOWN = 3


@dataclass(frozen=True)
class Listing:
    """The images of a folder, in an order that depends on their names alone.

    Attributes:
        names: The path of each image within the folder, with "/" between its parts.
        labels: The class of each image, or None if the images are not in class folders.
        classes: The classes that were given, or else the sorted labels.
    """

    names: list[str]
    labels: list[str] | None = None
    classes: Classes | None = None


def list_images(root: Path, classes: Classes | None) -> Listing:
    """Return the images under `root`, with a warning about whatever is left out."""
    if not root.is_dir():
        found = "a file" if root.exists() else "nothing"
        error = NotADirectoryError if root.exists() else FileNotFoundError
        raise error(f"There is {found} at {root}. Pass a folder that holds a folder of images for each class.")
    files = list(_files_under(root, "", frozenset()))
    images = [name for name in files if _is_image(name)]
    if not images:
        found = f"Its files are [{short_list(files, _FILES_SHOWN)}]" if files else "It has no visible files"
        raise DataError(f"{root} holds no images. {found}, but an image's name ends in one of {' '.join(_SUFFIXES)}.")

    in_folders = [name for name in images if "/" in name]
    if not in_folders:
        _warn_of_other_files(root, [name for name in files if not _is_image(name)])
        return Listing(images)

    found_classes = tuple(sorted(set(map(_class_of, in_folders))))
    if classes is None:
        _refuse_a_folder_too_high(root, found_classes, in_folders)
        _warn_of_doubtful_classes(root, found_classes)
        classes = found_classes
    else:
        classes = tuple(map(composed, classes))
        _check_given_classes(root, classes, found_classes)
    _warn_of_loose_images(root, [name for name in images if "/" not in name])

    wanted = set(classes)
    in_classes = [name for name in files if "/" in name and _class_of(name) in wanted]
    _warn_of_other_files(root, [name for name in in_classes if not _is_image(name)])
    names = [name for name in in_classes if _is_image(name)]
    return Listing(names, [_class_of(name) for name in names], classes)


def composed(name: str) -> str:
    """Return a name with each accent joined to its letter. Some file systems store them apart."""
    return unicodedata.normalize("NFC", name)


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [one for one in entries if not one.name.startswith(".") and one.name.lower() not in _SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: (composed(entry.name), entry.name))


def _files_under(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yield the name of each visible file at any depth. Links are followed, unless they lead back up."""
    real_folder = folder.resolve()
    if real_folder in ancestors:
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from _files_under(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real_folder})
        else:
            yield prefix + entry.name


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _class_of(name: str) -> str:
    return composed(name.partition("/")[0])


def _refuse_a_folder_too_high(root: Path, classes: Classes, names: list[str]) -> None:
    """Refuse a folder whose folders are splits of the data, or that only wraps another, as archives do."""

    def named_with(words: frozenset[str]) -> list[str]:
        return [name for name in classes if words & set(re.findall("[a-z]+", name.lower()))]

    training = named_with(_TRAINING_WORDS)
    held_out = named_with(_HELD_OUT_WORDS)
    if training and held_out and training != held_out and len(classes) <= _MOST_FOLDERS_BESIDE_SPLITS:
        finding = f"the folders {training[0]!r} and {held_out[0]!r}, which seem to be splits of the data"
        inner = root / training[0]
    elif len(classes) == 1 and all(name.count("/") > 1 for name in names):
        finding = f"all its images in folders within {classes[0]!r}, which seem to be the classes"
        inner = root / classes[0]
    else:
        return
    raise DataError(
        f"{root} has {finding}, but each of its own folders would be a class. Pass the folder that holds the classes, "
        f"such as {str(inner)!r}. If you mean this, pass classes=[{short_list(classes)}]."
    )


def _warn_of_doubtful_classes(root: Path, classes: Classes) -> None:
    folders = [composed(entry.name) for entry in _visible_entries(root) if entry.is_dir()]
    if empty := sorted(set(folders) - set(classes)):
        warn(
            f"In {root}, the folders [{short_list(empty)}] hold no images, so they are not classes. Fill or remove "
            "them, or list the classes that you mean in classes=."
        )
    if finding := stray_label(classes):
        warn(
            f"Each folder of {root} is a class, but {finding}. Merge or rename the folders. If you mean this, list "
            "them in classes=."
        )


def _check_given_classes(root: Path, classes: Classes, found: Classes) -> None:
    """Accept classes that lack a folder, or warn of folders that are no class. Both at once suggest a misspelling."""
    unlisted = sorted(set(found) - set(classes))
    absent = sorted(set(classes) - set(found))
    if unlisted and (absent or not classes):
        raise DataError(
            f"classes has [{short_list(absent)}], of which {root} has no images, and lacks its folders "
            f"[{short_list(unlisted)}]. Spell each class as its folder is spelled."
        )
    if unlisted:
        warn(
            f"The folders [{short_list(unlisted)}] of {root} are not in classes, so their images are left out. To use "
            "them, add them to classes."
        )


def _warn_of_loose_images(root: Path, names: list[str]) -> None:
    if names:
        warn(
            f"Left out {counted(len(names), 'image')} of {root} that no class folder holds: "
            f"{short_list(names, _FILES_SHOWN)}. Move each into its class's folder. Images without classes need a "
            "folder that has no folders of images."
        )


def _warn_of_other_files(root: Path, names: list[str]) -> None:
    if names:
        warn(
            f"Left out {counted(len(names), 'file')} of {root}: {short_list(names, _FILES_SHOWN)}. An image's name "
            f"ends in one of {' '.join(_SUFFIXES)}. Convert or rename any that are images, and move the others away."
        )
