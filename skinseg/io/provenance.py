"""The provenance record at the end of each generated file: `source INPUTS TYPE; skinseg KEY CRC`.

The checksum covers the file up to the record, so it detects any edit. A table's record is in a hidden sidecar file.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from isal.isal_zlib import crc32

from skinseg._typing import StrPath

# Version 0.2 wrote digests of paths instead of the output type. Version 0.1 wrote no `source` part.
_RECORD_PATTERN = re.compile(
    rb"(?:source (?P<inputs>[0-9a-f,]*) (?:[0-9a-f,]{16,}|(?P<type>[a-z-]+)); )?"
    rb"(?P<end>skinseg (?P<key>[0-9a-f]{32}) (?P<checksum>[0-9a-f]{8}))"
)
_KEY_AND_CHECKSUM_BYTES = 49
_TAIL_BYTES = 4096
_BLOCK_BYTES = 1 << 20
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class ProvenanceRecord(NamedTuple):
    """The origin of a generated file.

    `key` is a digest of the inputs and settings, and `inputs` has a digest of each input's content. `output_type` is
    None in a record from version 0.2 or earlier. `is_unmodified` is whether the file matches the checksum.
    """

    key: str
    inputs: tuple[str, ...]
    output_type: str | None
    is_unmodified: bool = True

    def format_source(self) -> bytes:
        """Return the serialised source fields of the record."""
        return f"source {','.join(self.inputs)} {self.output_type}; ".encode()

    def format_key(self, checksum: int) -> bytes:
        """Return the serialised key with the content's `checksum`."""
        return f"skinseg {self.key} {checksum:08x}".encode()


class _RecordEmbedding(NamedTuple):
    """How a file format embeds the record, which replaces the last `trim_bytes` of the file.

    `prefix` maps the record's length to the bytes before it. `suffix` maps the prefix and record to the bytes after it.
    """

    trim_bytes: int
    prefix: Callable[[int], bytes]
    suffix: Callable[[bytes], bytes] = lambda _: b""


def _encode_varint(number: int) -> bytes:
    """Encode `number` as a Protobuf varint, always in two bytes."""
    return bytes([number & 127 | 128, number >> 7])


PROVENANCE_FORMATS = {
    "png": _RecordEmbedding(
        len(_PNG_END),
        lambda length: (9 + length).to_bytes(4) + b"tEXtSoftware\0",
        lambda chunk: crc32(chunk[4:]).to_bytes(4) + _PNG_END,
    ),
    # A comment segment.
    "jpg": _RecordEmbedding(2, lambda length: b"\xff\xfe" + (2 + length).to_bytes(2), lambda _: b"\xff\xd9"),
    "mp4": _RecordEmbedding(0, lambda length: (8 + length).to_bytes(4) + b"free"),
    # The last key of an object that is not empty, and whose text ends "\n}\n".
    "json": _RecordEmbedding(3, lambda _: b',\n "stamp": "', lambda _: b'"\n}\n'),
    # The archive's comment.
    "npz": _RecordEmbedding(2, lambda length: length.to_bytes(2, "little")),
    "html": _RecordEmbedding(0, lambda _: b"<!-- ", lambda _: b" -->\n"),
    # One more entry of the model's `metadata_props`.
    "onnx": _RecordEmbedding(
        0, lambda length: b"\x72%b\x0a\x05stamp\x12%b" % (_encode_varint(10 + length), _encode_varint(length))
    ),
}


def append_provenance(file: BinaryIO, file_format: str, record: ProvenanceRecord) -> None:
    """Append `record` to a complete, readable and writable `file`. `file_format` is in `PROVENANCE_FORMATS`."""
    trim_bytes, prefix, suffix = PROVENANCE_FORMATS[file_format]
    header = prefix(len(record.format_source()) + _KEY_AND_CHECKSUM_BYTES) + record.format_source()
    checksum = crc32(header, _compute_checksum(file, file.seek(-trim_bytes, os.SEEK_END)))
    encoded_record = header + record.format_key(checksum)
    file.write(encoded_record + suffix(encoded_record))


def format_sidecar_line(file: BinaryIO, record: ProvenanceRecord) -> bytes:
    """Return the sidecar line that holds `record` and the checksum of the complete `file`."""
    return record.format_source() + record.format_key(_compute_checksum(file, file.seek(0, os.SEEK_END))) + b"\n"


def get_sidecar_path(path: StrPath) -> str:
    """Return the path of the hidden file that holds the provenance record of `path`.

    A long name is replaced by its CRC, so that a suffix of 5 more bytes stays within the limit of 255.
    """
    directory, name = os.path.split(os.path.realpath(path))
    if len(encoded := os.fsencode(name)) > 240:
        name = f"{crc32(encoded):08x}"
    return os.path.join(directory, f".{name}.skinseg")


def read_provenance(path: StrPath) -> ProvenanceRecord | None:
    """Return the record in the file at `path` or in its sidecar, or None if there is none or it is unreadable."""
    if not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        start, tail = file.seek(max(0, size - _TAIL_BYTES)), file.read()
        record = None
        if b"skinseg " in tail and (matches := list(_RECORD_PATTERN.finditer(tail))):
            match, trailer = matches[-1], tail[matches[-1].end() :]
            # The checksum does not cover bytes that were appended after the record.
            is_at_end = trailer[4:] == _PNG_END or any(
                trailer == embedding.suffix(b"") for embedding in PROVENANCE_FORMATS.values()
            )
            record = _parse_record(match, _compute_checksum(file, start + match.start("end")) if is_at_end else None)
        if not (record and record.is_unmodified) and os.path.isfile(sidecar_path := get_sidecar_path(path)):
            checksum = _compute_checksum(file, size)
            with open(sidecar_path, "rb") as sidecar:
                records = [_parse_record(match, checksum) for match in _RECORD_PATTERN.finditer(sidecar.read())]
            return max(reversed(records), key=lambda record: record.is_unmodified, default=record)
        return record
    return None


def _parse_record(match: re.Match[bytes], actual_checksum: int | None) -> ProvenanceRecord:
    inputs, output_type, _, key, checksum = (value.decode() for value in match.groups(b""))
    digests = tuple(inputs.split(",")) if inputs else ()
    return ProvenanceRecord(key, digests, output_type or None, int(checksum, 16) == actual_checksum)


def _compute_checksum(file: BinaryIO, length: int) -> int:
    """Return the CRC-32 of the first `length` bytes, and leave the file position after them."""
    file.seek(0)
    checksum = 0
    for start in range(0, length, _BLOCK_BYTES):
        checksum = crc32(file.read(min(_BLOCK_BYTES, length - start)), checksum)
    return checksum
