"""Split lists and groups files: text files and CSV tables whose rows contain image names."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from skinseg.datasets.name_matching import SUFFIX_PATTERN, NameIndex, has_file_suffix
from skinseg.datasets.pairing import Pair, Pairing, strip_mask_affix
from skinseg.exceptions import SkinsegError, format_error, format_examples, prefix_errors, suggest_name
from skinseg.io.filesystem import normalise_name
from skinseg.io.text_files import read_text
from skinseg.reporter import Reporter

_FILE_HEADING = re.compile(r"(?:image|img|photo|picture|file)s?(?:file)?(?:name|path|id)?s?|(?:full)?(?:path|stem)s?")
# These headings may also denote a row number or a person's name.
_AMBIGUOUS_HEADING = re.compile(r"(?:name|id)s?")
_SPACE_AFTER_SUFFIX = re.compile(rf"({SUFFIX_PATTERN})\s+")
# A column with at most this ratio of distinct values to rows holds categories, not names.
_MAX_CATEGORY_RATIO = 0.75


class _FileListRow(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell at index `column`, or an empty string if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


class _NameTable(NamedTuple):
    """`header` has case-folded cells, or none if the file has no header. `rows` contains (row, image index) tuples."""

    header: _FileListRow
    file_column: int
    rows: list[tuple[_FileListRow, int]]


def _read_name_table(path: Path, names: NameIndex, reporter: Reporter, value_heading: str | None = None) -> _NameTable:
    """Read the table at `path`, and resolve the image name in each row against `names`.

    `value_heading` is the case-folded heading of a column that contains no image names. Raises SkinsegError, with the
    line number, for a row that does not match exactly one image.
    """
    header, rows = _split_header(_read_rows(path, names), names, value_heading)
    if not rows:
        return _NameTable(header, 0, [])
    columns = list(range(max(len(row.cells) for row in (header, *rows))))
    columns = [column for column in columns if header.get_cell(column) != value_heading] or columns
    ranks = {column: _rank_column(column, header, rows, names) for column in columns}
    file_column = max(columns, key=ranks.__getitem__)
    competing_columns = [
        column for column in columns if column != file_column and ranks[column].has_comparable_rank(ranks[file_column])
    ]
    cells = [row.get_cell(file_column) for row in rows]
    title_count = 0 if header.cells else _count_title_rows(cells, names)
    if title_count:
        reporter.report_warning(
            f"{path}: read line {rows[0].line_number} as a title: {' '.join(rows[0].cells).strip()}"
        )
    if not header.cells and cells[0] == "0" and cells[1:] and all(map(has_file_suffix, cells[1:])):
        raise SkinsegError(
            f"{path}, line {rows[0].line_number}: '0' could be an image or the default header of pandas; add its "
            "extension, or change it to 'file'"
        )
    resolved_rows = []
    for row in rows[title_count:]:
        with prefix_errors(f"{path}, line {row.line_number}"):
            name = row.get_cell(file_column)
            if not name:
                raise SkinsegError(f"column {file_column + 1} has no image name; add it, or remove the row")
            index = names.resolve_name(name)
            for cell in filter(None, map(row.get_cell, competing_columns)):
                if index not in names.find_matches(cell) and (names.find_matches(cell) or has_file_suffix(cell)):
                    raise SkinsegError(
                        f"both '{name}' and '{cell}' could be the image of this row; list one image per line, or give "
                        "the column of image names the heading 'file'"
                    )
        resolved_rows.append((row, index))
    return _NameTable(header, file_column, resolved_rows)


def _read_rows(path: Path, names: NameIndex) -> list[_FileListRow]:
    """Return the non-empty rows of the file `path`. A `#` line is a comment unless it is in `names` or a header."""
    text = re.sub(r"\r\n?", "\n", read_text(path)).replace("\ufeff", "")
    lines = text.split("\n")
    if declaration := re.match(r'"?sep=(.)"?\W*?$', lines[0], re.IGNORECASE):
        delimiter, text = declaration[1], text.removeprefix(lines[0])
    else:
        data_lines = [re.sub('"[^"]*"', "", line) for line in lines if not line.startswith("#")]
        delimiter = max("\t;,|", key=lambda candidate: sum(candidate in line for line in data_lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            line = lines[reader.line_num - 1].strip()
            if line.startswith("#") and not names.find_matches(cells[0]) and not _is_header(cells[1:], names):
                continue
            if any(delimiter in names.paths[index] for index in names.find_matches(line)):
                cells = [line]
            elif len(cells) == 1 and not names.find_matches(cells[0]):
                uncommented = re.sub(r"\s+#.*", "", cells[0])
                cells = _SPACE_AFTER_SUFFIX.sub("\\1\n", uncommented).split("\n")
            rows.append(_FileListRow(reader.line_num, [cell.strip() for cell in cells]))
    except csv.Error as error:
        raise SkinsegError(f"{path}, line {reader.line_num}: not valid CSV ({format_error(error)})") from error
    return [row for row in rows if any(row.cells)]


def _normalise_heading(cell: str) -> str:
    return re.sub(r"[\W_]+", "", normalise_name(cell))


def _has_image_name(cells: Sequence[str], names: NameIndex) -> bool:
    return any(has_file_suffix(cell) or names.find_matches(cell) for cell in cells)


def _is_header(cells: Sequence[str], names: NameIndex, value_heading: str | None = None) -> bool:
    return not _has_image_name(cells, names) and any(
        _FILE_HEADING.fullmatch(_normalise_heading(cell))
        or _AMBIGUOUS_HEADING.fullmatch(_normalise_heading(cell))
        or normalise_name(cell) == value_heading
        for cell in cells
    )


def _split_header(
    rows: list[_FileListRow], names: NameIndex, value_heading: str | None
) -> tuple[_FileListRow, list[_FileListRow]]:
    """Return the last header above the first image name, and the rows below it without any repeated header."""
    first_data_index = next((index for index, row in enumerate(rows) if _has_image_name(row.cells, names)), len(rows))
    for index in reversed(range(first_data_index)):
        if _is_header(cells := rows[index].cells, names, value_heading):
            header = _FileListRow(rows[index].line_number, [normalise_name(cell) for cell in cells])
            return header, [row for row in rows[index + 1 :] if row.cells != cells]
    return _FileListRow(0, []), rows


class _ColumnRank(NamedTuple):
    """Sort key for selecting the column of image names. The fields are in descending order of priority."""

    has_suffixes: bool
    has_file_heading: bool
    is_distinct: bool
    has_ambiguous_heading: bool
    match_count: int
    has_heading: bool

    def has_comparable_rank(self, best: "_ColumnRank") -> bool:
        """Return whether this column is as plausible as `best`, in which case both must match the same images."""
        if self.has_heading and self.has_file_heading != best.has_file_heading:
            return self.has_file_heading
        return self.has_suffixes or (not best.has_suffixes and self.is_distinct >= best.is_distinct)


def _rank_column(column: int, header: _FileListRow, rows: list[_FileListRow], names: NameIndex) -> _ColumnRank:
    values, heading = [cell for row in rows if (cell := row.get_cell(column))], header.get_cell(column)
    has_suffixes = 2 * sum(map(has_file_suffix, values)) >= max(len(values), 1)
    match_count = sum(bool(names.find_matches(value)) for value in values)
    return _ColumnRank(
        has_suffixes,
        bool(_FILE_HEADING.fullmatch(_normalise_heading(heading))),
        match_count > 0 and len(set(values)) > _MAX_CATEGORY_RATIO * len(values),
        bool(_AMBIGUOUS_HEADING.fullmatch(_normalise_heading(heading))),
        match_count,
        column < len(header.cells),
    )


def _count_title_rows(cells: list[str], names: NameIndex) -> int:
    """Count the leading `cells` that are titles: they differ from valid names in extension, digits or spaces."""

    def get_features(cell: str) -> tuple[bool, ...]:
        return has_file_suffix(cell), bool(re.search(r"\d", cell)), " " in cell

    matched_features = {get_features(cell) for cell in cells if names.find_matches(cell)}
    for count, cell in enumerate(cells):
        has_suffix, has_digit, has_space = features = get_features(cell)
        if not matched_features or has_suffix or features in matched_features or (has_digit and not has_space):
            return count
        if names.find_matches(cell) or (has_space and names.find_matches(cell.split()[0])):
            return count
    return 0


def split_column(source: Path) -> tuple[Path, str]:
    """Split `source`, of the form `FILE.csv:COLUMN`, into the path and the heading, which is empty if absent."""
    file, _, column = str(source).rpartition(":")
    return (Path(file), column) if Path(file).is_file() and not source.exists() else (source, "")


def read_list(path: Path, pairing: Pairing, reporter: Reporter) -> list[Pair]:
    """Return the pairs of `pairing` that the split list at `path` names. Skipped titles are reported to `reporter`.

    Raises SkinsegError if the list is empty, or if a row does not match exactly one pair.
    """
    names = _index_names(pairing)
    rows = _read_name_table(path, names, reporter).rows
    if not rows:
        raise SkinsegError(f"{path}: it lists no images; add one name per line, or set the subset to 0")
    for row, index in rows:
        if index >= len(pairing.pairs):
            raise SkinsegError(
                f"{path}, line {row.line_number}: {names.paths[index]} is unpaired; add its mask or image"
            )
    return [pairing.pairs[index] for index in sorted({index for _, index in rows})]


def read_groups(source: Path, pairing: Pairing, reporter: Reporter) -> dict[Pair, str]:
    """Return the group of each pair of `pairing` in the table `source`, which may end in `:COLUMN`.

    Rows for unpaired files are skipped, and pairs without a group are reported to `reporter`. Raises SkinsegError for
    an unmatched row, an image in two groups, or a missing or ambiguous group column.
    """
    path, heading = split_column(source)
    table = _read_name_table(path, _index_names(pairing), reporter, normalise_name(heading or "group"))
    with prefix_errors(path):
        group_column = _find_group_column(table, heading)
    groups: dict[Pair, str] = {}
    canonical_names: dict[str, str] = {}
    for row, index in table.rows:
        if (group := row.get_cell(group_column)) and index < len(pairing.pairs):
            pair = pairing.pairs[index]
            group = canonical_names.setdefault(normalise_name(unicodedata.normalize("NFKC", group)).rstrip("."), group)
            if groups.setdefault(pair, group) != group:
                raise SkinsegError(
                    f"{path}, line {row.line_number}: {pair.image} is in both '{groups[pair]}' and '{group}'; keep one"
                )
    if not groups:
        raise SkinsegError(f"{path}: no row assigns a group to an image; use the columns file and group")
    if missing := [pair.image for pair in pairing.pairs if pair not in groups]:
        reporter.report_warning(f"{path}: {len(missing)} images have no group: {format_examples(missing)}")
    return groups


def _index_names(pairing: Pairing) -> NameIndex:
    """Index the pairs of `pairing`, followed by the unpaired files so that their names cannot resolve to a pair."""
    entries: list[Sequence[str]] = [
        (pair.image, *pair.masks, *map(strip_mask_affix, pair.masks)) for pair in pairing.pairs
    ]
    entries += [(image,) for image in pairing.unpaired_images]
    entries += [(mask, strip_mask_affix(mask)) for mask in pairing.unpaired_masks]
    return NameIndex(entries)


def _find_group_column(table: _NameTable, heading: str) -> int:
    headings = table.header.cells
    if normalise_name(heading or "group") in headings:
        return headings.index(normalise_name(heading or "group"))
    if heading:
        raise SkinsegError(f"no column has the heading '{heading}'; {suggest_name(heading, filter(None, headings))}")
    used_columns = {column for row, _ in table.rows for column, cell in enumerate(row.cells) if cell}
    columns = sorted(used_columns - {table.file_column})
    if len(columns) > 1:
        columns = [column for column in columns if not _is_row_index(table, column)] or columns
    if len(columns) > 1:
        choices = ", ".join(table.header.get_cell(column) or f"column {column + 1}" for column in columns)
        raise SkinsegError(
            f"several columns could hold the groups ({choices}); give one the heading 'group', or use FILE.csv:COLUMN"
        )
    return min(columns, default=table.file_column + 1)


def _is_row_index(table: _NameTable, column: int) -> bool:
    values = [row.get_cell(column) for row, _ in table.rows]
    return column == 0 and any(values == [str(start + offset) for offset in range(len(values))] for start in (0, 1))
