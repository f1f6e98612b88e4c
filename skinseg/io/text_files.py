"""Decoding the text files that users write: configs, lists, tables and label files."""

import os

from skinseg._typing import StrPath
from skinseg.exceptions import SkinsegError
from skinseg.io.filesystem import require_file

# The encodings of editors and spreadsheets. With more candidates, chardet often misidentifies a short file.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: StrPath) -> str:
    """Return the text of the file `path`. Raises SkinsegError as `require_file` and `decode_text` do."""
    require_file(path)
    with open(path, "rb") as file:
        return decode_text(file.read(), os.fspath(path))


def decode_text(data: bytes, source_name: str) -> str:
    """Return `data` as text, without a byte order mark and with its line endings unchanged.

    Raises SkinsegError, which names `source_name`, if `data` is not UTF-8, UTF-16, UTF-32 or Windows-1252.
    """
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeError as error:
        raise SkinsegError(f"{source_name}: not a text file in a supported encoding; save it as UTF-8") from error
