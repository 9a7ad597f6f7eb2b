"""Finds the pictures in a folder, without opening them."""

import os
from collections.abc import Iterator
from pathlib import Path

from peerfl.errors import InputError

# By Pillow's names. It knows more formats, but would start Ghostscript for one of them.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
SUFFIXES = tuple(suffix for each in FORMATS.values() for suffix in each)
# What archives, file servers and viewers leave behind, besides the names that start with a dot.
CLUTTER = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """The folder's entries, in an order that is the same on every file system."""
    try:
        entries = sorted(os.scandir(folder), key=lambda each: each.name)
    except OSError as error:
        message = f"the folder of pictures {str(folder)!r} cannot be read ({error.strerror})"
        raise InputError(message) from None
    return [each for each in entries if each.name[0] != "." and each.name.lower() not in CLUTTER]


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Relative paths, at any depth. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        return
    for entry in visible(folder):
        if os.path.isdir(entry):
            yield from (f"{entry.name}/{name}" for name in files_in(Path(entry), (*above, real)))
        else:
            yield entry.name


def pictures_in(folder: Path) -> Iterator[str]:
    return filter(is_picture, files_in(folder))
