"""Reads a folder without knowing its format."""

import os


def every_byte(folder):
    """The names and the contents of all its files."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return b"\n".join(os.fsencode(path) + b"\n" + path.read_bytes() for path in files)
