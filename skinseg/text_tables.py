"""Plain-text table formatting."""

import re
from collections.abc import Iterable, Sequence

# File names can hold line breaks, terminal escapes and bytes that are not UTF-8.
_UNPRINTABLE_PATTERN = "[\x00-\x1f\x7f-\x9f\ud800-\udfff]"


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters and surrogates replaced by backslash escapes."""
    return text if text.isprintable() else re.sub(_UNPRINTABLE_PATTERN, lambda match: ascii(match[0])[1:-1], text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_column_count: int = 1) -> str:
    """Return `header` and `rows` as aligned lines: the first `text_column_count` columns left, the others right."""
    cells = [[escape_unprintable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
