"""PNG chunk validation. Pillow does not verify the CRC of IDAT chunks, and fails on a corrupt metadata chunk."""

from collections.abc import Iterator

from isal.isal_zlib import crc32

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA_TYPES = (b"tEXt", b"zTXt", b"iTXt", b"eXIf")


def sanitise_png(data: bytes) -> bytes:
    """Return the PNG file `data` without corrupt metadata chunks, and with the valid ones before the first IDAT.

    Pillow reads only the chunks before IDAT when it opens a file. Raises ValueError if an IDAT chunk fails its CRC.
    """
    chunks: list[memoryview] = []
    first_idat_index, is_modified = None, False
    for chunk_type, chunk in _iterate_chunks(data):
        is_complete = len(chunk) == 12 + int.from_bytes(chunk[:4])
        is_valid = is_complete and crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type == b"IDAT":
            if is_complete and not is_valid:
                raise ValueError("an IDAT chunk does not match its checksum")
            first_idat_index = len(chunks) if first_idat_index is None else first_idat_index
        elif not is_valid and (chunk_type in (*_METADATA_TYPES, b"tIME", b"pHYs") or first_idat_index is not None):
            is_modified = True
            continue
        elif chunk_type in _METADATA_TYPES and first_idat_index is not None:
            chunks.insert(first_idat_index, chunk)
            is_modified = True
            continue
        chunks.append(chunk)
    return b"".join([SIGNATURE, *chunks]) if is_modified else data


def read_png_chunk(data: bytes, chunk_type: bytes) -> bytes:
    """Return the payload of the first chunk of `chunk_type` in the PNG file `data`, or b"" if there is none."""
    return next((bytes(chunk[8:-4]) for actual_type, chunk in _iterate_chunks(data) if actual_type == chunk_type), b"")


def _iterate_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    start, chunk_type = len(SIGNATURE), b""
    while chunk_type != b"IEND" and (chunk_type := data[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(data[start : start + 4])
        yield chunk_type, memoryview(data)[start:end]
        start = end
