"""Turn a file's bytes into text, and refuse where the encoding would be a guess."""

import codecs
import re

from kit.data.records import BadData

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What other code pages look like when read as Windows-1252: whole words of accents, or symbols and capitals in words.
_NOT_WESTERN = re.compile(r"[À-ÖØ-öø-ÿ]{4}|[^\x00-\x7f]{6}|\ufffd|[a-z][¡-¬¯³¶¸-¿ƒ†‡ˆ‰ŠŽŸÀ-ÖØ-Þ][a-z]")
_WINDOWS = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5"]


def decode(data: bytes, encoding: str | None) -> str:
    """The text, with no byte order marks and with every line ending in a line feed."""
    encoding = encoding or _evident_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise BadData(f'cannot be read as "{encoding}", which is no encoding. Try "utf-8" or "cp1252".') from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadData(f"line {line} is not {encoding} text. Save the file again as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadData(f"line {line} holds a NUL byte, which is no text. Remove it, or save the file as UTF-8 CSV.")
    # Files that were joined together have a mark at the start of each.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")
    # Text copied from a chat keeps its code fence. Blanking that leaves the line numbers right.
    return fenced[1] if (fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.S)) else text


def _evident_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if data[:200].count(0) > 5:
        return "utf-16-be" if data[:200:2].count(0) > data[1:200:2].count(0) else "utf-16-le"
    text = data.decode("utf-8", "replace")
    faults = text.count("\ufffd") - data.count("\ufffd".encode())
    if not faults or len(text) - len(text.encode("ascii", "ignore")) > 2 * faults:
        return "utf-8"  # Whole, or damaged in a few places.
    western = data.decode("cp1252", "replace")
    if not (odd := _NOT_WESTERN.search(western)):
        return "cp1252"

    from charset_normalizer import from_bytes

    guess = from_bytes(data[:100_000], cp_isolation=[*_WINDOWS, "mac_roman"]).best()
    line = western.count("\n", 0, odd.start()) + 1
    raise BadData(
        f"line {line} is in neither UTF-8 nor Western Windows encoding. Save the file as UTF-8, "
        f'or name its encoding: perhaps encoding="{guess.encoding if guess else "cp1250"}".'
    )
