"""Text file decoding, and escaping of CSV cells for spreadsheets."""

import json
from pathlib import Path

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def read_text(file: Path, encoding: str | None = None) -> str:
    """Decode a text file strictly.

    Args:
        file: Path of the file.
        encoding: Codec name. The default is UTF-8, or the Unicode encoding that a byte order mark
            declares.

    Returns:
        The text, without a byte order mark and with its line endings unchanged.

    Raises:
        ValueError: If `encoding` is not a codec, or the file is not valid in it.
    """
    content = file.read_bytes()
    try:
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"encoding must name a text codec, got {encoding!r}") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line_number} of {file} is not valid {encoding or error.encoding}; save the "
            "file as UTF-8 or, for a manifest, name its encoding, as in "
            "read_images(data, encoding='cp1252') or --encoding cp1252"
        ) from error


def escape_csv_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip("' ").startswith(_FORMULA_PREFIXES) else text


def unescape_csv_cell(cell: str) -> str:
    """Invert `escape_csv_cell`."""
    return cell[1:] if cell.startswith("'") and escape_csv_cell(cell[1:]) == cell else cell
