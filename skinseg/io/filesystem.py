"""File system operations: atomic writes, locks, directory listing and file digests."""

import hashlib
import os
import stat
import sys
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from skinseg._typing import StrPath
from skinseg.exceptions import SkinsegError, format_error, is_closed_pipe

if sys.platform != "win32":
    import fcntl

_TEMP_PREFIX = ".skinseg-"


def _get_temp_prefix(name: str) -> str:
    return f"{_TEMP_PREFIX}{zlib.crc32(os.fsencode(name)):08x}-"


@contextmanager
def report_write_errors(path: StrPath) -> Iterator[None]:
    """Convert an OSError in the block, other than a closed pipe, to a SkinsegError that names `path`."""
    try:
        yield
    except OSError as error:
        if is_closed_pipe(error):
            raise
        is_in_use = sys.platform == "win32" and isinstance(error, PermissionError)
        hint = "; close any program that has it open" if is_in_use else ""
        raise SkinsegError(f"{os.fspath(path)}: cannot write it: {format_error(error)}{hint}") from error


@contextmanager
def open_atomic(path: StrPath, move_file: Callable[[str, StrPath], None] | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that `move_file` (default: `os.replace`) moves to `path` if the block succeeds.

    Missing directories are created, and the permissions of a replaced file are preserved. Raises SkinsegError if
    `path` cannot be written.
    """
    directory, name = os.path.split(path)
    temp_path = ""
    try:
        with report_write_errors(path):
            if directory and not os.path.isdir(directory):
                os.makedirs(directory, exist_ok=True)
            opener = _open_owner_only if os.path.exists(path) else None
            while True:
                temp_path = os.path.join(directory, f"{_get_temp_prefix(name)}{os.urandom(4).hex()}.tmp")
                with open(temp_path, "x+b", 1 << 16, opener=opener) as file:
                    # Another process may remove it as stale before it is locked.
                    if not try_lock(file):
                        continue
                    yield file
                    file.flush()
                    if opener:
                        copy_permissions(path, temp_path)
                    if sys.platform == "win32":
                        file.close()
                    (move_file or os.replace)(temp_path, path)
                    return
    except BaseException:
        with suppress(OSError):
            os.unlink(temp_path)
        raise


def write_bytes(path: StrPath, data: bytes) -> None:
    """Write `data` to `path` atomically. Raises SkinsegError if `path` cannot be written."""
    with open_atomic(path) as file:
        file.write(data)


def check_not_in_use(path: StrPath) -> None:
    """Raise SkinsegError if `path` cannot be renamed, as on Windows while any program has it open."""
    with report_write_errors(path), suppress(FileNotFoundError):
        os.replace(path, path)


def remove_stale_temp_files(directory: StrPath, names: Iterable[str] | None = None) -> None:
    """Delete the temporary files that a killed process left in `directory` for `names` (default: any name)."""
    temp_names = []
    with suppress(OSError):
        temp_names = [name for name in os.listdir(directory) if name.startswith(_TEMP_PREFIX) and name.endswith(".tmp")]
    prefixes = set(map(_get_temp_prefix, names)) if temp_names and names is not None else None
    for name in temp_names:
        path = os.path.join(directory, name)
        if (prefixes is None or name[: name.rfind("-") + 1] in prefixes) and os.path.isfile(path):
            with suppress(OSError), open(path, "r+b") as file:
                if sys.platform == "win32":
                    file.close()  # On Windows, unlink fails while the writer has the file open, so no lock is needed.
                if try_lock(file):
                    os.unlink(path)


def try_lock(file: BinaryIO) -> bool:
    """Lock `file` until it is closed. Return False if another process has locked or deleted it."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            return not isinstance(error, BlockingIOError)
        return os.fstat(file.fileno()).st_nlink > 0
    return True


def copy_permissions(source: StrPath, target: StrPath) -> None:
    """Copy the mode, group and owner of `source` to `target`, as far as the file system and privileges allow."""
    with suppress(OSError):
        stat_result = os.stat(source)
        if sys.platform != "win32":
            for user_id in (-1, stat_result.st_uid):  # Any user may set the group; only root may set the owner.
                with suppress(OSError):
                    os.chown(target, user_id, stat_result.st_gid)
        os.chmod(target, stat.S_IMODE(stat_result.st_mode))


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .ppm .pgm .pbm .pnm .gif .avif .heic .heif .hif".split()
)
MASK_SUFFIXES = IMAGE_SUFFIXES | {".mat"}
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .qt .3gp .3g2 .f4v .mkv .webm .avi .divx .mpg .mpeg .mpe .m1v .m2v .vob .mod .tod .ts .mts .m2ts "
    ".m2t .wmv .asf .flv .ogv .mxf .nut .dv .ivf .y4m .rm .rmvb .h264 .264 .h265 .265 .hevc .mjpeg .mjpg".split()
)
_SYSTEM_NAMES = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"})


def get_suffix(name: str) -> str:
    """Return the extension of the file `name` in lower case, with its leading dot."""
    return os.path.splitext(name)[1].lower()


def normalise_name(text: str) -> str:
    """Return `text` in Unicode NFC and case-folded, for comparing file names."""
    return unicodedata.normalize("NFC", text).casefold()


def _raise_error(error: SkinsegError) -> None:
    raise error


def list_files(
    root: StrPath,
    suffixes: Collection[str] | None,
    *,
    excluded: StrPath | None = None,
    on_error: Callable[[SkinsegError], None] = _raise_error,
) -> Iterator[str]:
    """Yield the sorted relative POSIX paths of the files under `root`, except hidden and system files.

    `suffixes` are the extensions to include, or None for all. The subdirectory `excluded` is skipped. Symbolic links to
    directories are followed unless they form a cycle. `on_error` receives a SkinsegError for each directory that cannot
    be listed; the default raises it.
    """
    excluded_id = get_file_id(excluded) if excluded else None
    # The directories from `root` to the current one. Recursion would exceed its limit on a deep tree.
    stack: list[tuple[object, str, Iterator[os.DirEntry[str]]]] = []

    def push_directory(directory: str, prefix: str) -> None:
        directory_id = get_file_id(directory)
        if stack and directory_id in (excluded_id, *(ancestor_id for ancestor_id, _, _ in stack)):
            return
        try:
            stack.append((directory_id, prefix, iter(sorted(os.scandir(directory), key=lambda entry: entry.name))))
        except OSError as error:
            on_error(SkinsegError(f"{directory}: cannot list this directory: {format_error(error)}"))

    push_directory(os.fspath(root), "")
    while stack:
        _, prefix, entries = stack[-1]
        if (entry := next(entries, None)) is None:
            stack.pop()
        elif entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
            continue
        elif os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            push_directory(entry.path, f"{prefix}{entry.name}/")
        elif suffixes is None or get_suffix(entry.name) in suffixes:
            yield prefix + entry.name


def get_file_id(path: StrPath | int) -> object:
    """Return a hashable ID of `path`, which is equal for all paths and descriptors of one file or directory."""
    # Some network file systems have no inode numbers, nor do pipes and NUL on Windows.
    with suppress(OSError):
        if (stat_result := os.stat(path)).st_ino:
            return stat_result.st_dev, stat_result.st_ino
    return path if isinstance(path, int) else os.path.realpath(path)


def require_file(path: StrPath) -> None:
    """Raise SkinsegError unless `path` is a regular file. Reading a pipe or a device could block indefinitely."""
    if not os.path.isfile(path):
        cause = "not a regular file" if os.path.exists(path) else "no such file"
        raise SkinsegError(f"{os.fspath(path)}: {cause}")


def compute_file_digest(path: StrPath) -> str:
    """Return the hexadecimal SHA-256 of the file `path`. Raises SkinsegError if it cannot be read."""
    require_file(path)
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SkinsegError(f"{os.fspath(path)}: cannot read it: {format_error(error)}") from error
