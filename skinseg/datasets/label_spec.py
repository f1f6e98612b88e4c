"""Parsing the `skin` and `ignore` settings, which select label values, colours or classes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

KEYWORDS = ("auto", "white", "black", "non-black", "non-white")
_SKIN_SETTING = "data.skin (--skin)"


@dataclass(frozen=True)
class LabelSpec:
    """A keyword, label values, RGB colours or class names. `setting` is the name that error messages use for it."""

    keyword: str = ""
    labels: tuple[int, ...] = ()
    colours: tuple[tuple[int, ...], ...] = ()
    names: tuple[str, ...] = ()
    setting: str = field(default=_SKIN_SETTING, compare=False)

    def __str__(self) -> str:
        return self.keyword or ",".join([*map(str, self.labels), *map(format_hex_colour, self.colours), *self.names])


AUTO = LabelSpec("auto")
RawLabelSpec = str | int | Iterable[str | int]


def format_hex_colour(rgb: tuple[int, ...]) -> str:
    """Return the 8-bit colour `rgb` as `#rrggbb`."""
    return "#" + bytes(rgb).hex()


def parse_label_spec(raw_value: RawLabelSpec, setting: str = _SKIN_SETTING) -> LabelSpec:
    """Parse `raw_value`, the value of the option or config key `setting`. Raise ValueError if it is malformed."""
    return replace(_parse_values(raw_value), setting=setting)


def _parse_values(raw_value: RawLabelSpec) -> LabelSpec:
    text = (
        ",".join(map(str, raw_value))
        if isinstance(raw_value, Iterable) and not isinstance(raw_value, str)
        else str(raw_value)
    )
    text = text.strip().lower()
    if text in KEYWORDS:
        return LabelSpec(text)
    parts = re.split(r"[,;\s]+", re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text).strip(",; "))
    if all(re.fullmatch(r"#[0-9a-f]{6}", part) for part in parts):
        return LabelSpec(colours=tuple(tuple(bytes.fromhex(part[1:])) for part in parts))
    if all(re.fullmatch(r"\d{1,5}(-\d{1,5})?", part) for part in parts):
        spans = [sorted(map(int, part.split("-"))) for part in parts]
        return LabelSpec(labels=tuple(sorted({label for span in spans for label in range(span[0], span[-1] + 1)})))
    names = [name.strip() for name in re.split("[,;]", text.strip(",; "))]
    if all(re.match(r"(?!#).*[^\W\d]", name) for name in names):
        return LabelSpec(names=tuple(sorted(set(names))))
    raise ValueError(
        f"'{text}' is none of {', '.join(KEYWORDS)}, label values such as 10,13-17, colours such as '#00ff00', "
        "or class names such as face,neck"
    )


def parse_ignore_spec(raw_value: RawLabelSpec | None) -> LabelSpec | None:
    """Parse the `ignore` setting: None if `raw_value` is None or "none". Raise ValueError if malformed or auto."""
    spec = None if raw_value in (None, "none") else parse_label_spec(raw_value, "data.ignore (--ignore)")
    if spec == AUTO:
        raise ValueError("ignore cannot be auto; give label values, colours or class names")
    return spec
