"""Tell what kind of source this is, and hand it to its reader."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import httpx

from kit.core.secrets import find_token
from kit.data import records
from kit.data.columns import Wanted
from kit.data.documents import read_json, unwrap
from kit.data.records import BadData, Record, check_shape, check_size, choose_part, refuse_split
from kit.data.tables import read_delimited
from kit.data.workbooks import read_workbook

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r"\.(?:csv|tsv|txt|xlsx?|jsonl?|ndjson|parquet|gz)$", re.I)
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Too alike to be told apart, so a file that looks like one of these is refused.
_CODE_PAGES = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "mac_roman"]


def source_name(source: Any) -> str:
    if _is_address(source):  # A password or a signed link's query is a secret.
        return re.sub(r"(?<=//)[^/]*@|[?#].*", "", source)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


def read_source(
    source: Any, wanted: Wanted, split: str | None, subset: str | None, encoding: str | None
) -> Iterable[Record]:
    if _is_address(source):
        return _read_bytes(_download(source), Path(source_name(source)), wanted, split, encoding)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        on_hub = isinstance(source, str) and _HUB_ID.fullmatch(source) and not _FILE_NAME.search(source)
        if os.path.isdir(path):
            return _numbered(_load_dataset(str(path), split, subset))
        if on_hub and not os.path.exists(path):
            return _numbered(_load_dataset(str(source), split, subset))
        return _read_bytes(_file(path), path, wanted, split, encoding)
    if isinstance(source, Mapping):
        if source and all(hasattr(part, "features") for part in source.values()):
            return _numbered(choose_part(source, split))
        document = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in source.items()}
        return _numbered(unwrap(document, wanted, split) or [document])
    refuse_split(split)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        if not source.columns.is_unique:
            raise BadData("has two columns of one name. Rename one of them.")
        named_index = any(source.index.names) and not set(source.index.names) & set(source.columns)
        return _numbered((source.reset_index() if named_index else source).to_dict("records"))
    if isinstance(source, Iterable) and not isinstance(source, bytes | io.IOBase):
        return _numbered(source)
    raise BadData("is no source of rows. Pass a file's path, a Hub id, a DataFrame, a Dataset or a list of dicts.")


def _numbered(rows: Any) -> Iterable[Record]:
    check_shape(getattr(rows, "num_rows", 0), 0)
    if hasattr(rows, "features") and getattr(rows, "format", {}).get("type", "lazy") is None:
        batches = rows.iter(1000)  # A Dataset decodes several times faster by the batch.
        rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _is_address(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def _file(path: Path) -> bytes:
    try:
        check_size(path.stat().st_size)
        return path.read_bytes()
    except FileNotFoundError as error:
        raise BadData(f"is no file in {Path.cwd()}. Check the path; a Hub id looks like openai/gsm8k.") from error
    except OSError as error:
        raise BadData(f"cannot be read: {error.strerror}. Check the file.") from error


def _download(address: str) -> bytes:
    data = bytearray()
    try:
        with httpx.stream("GET", address, follow_redirects=True, timeout=60) as response:
            if not response.is_success:
                raise BadData(f"answered HTTP {response.status_code}. Check the address, or download the file.")
            for chunk in response.iter_bytes():
                data += chunk
                check_size(len(data))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadData(
            f"could not be downloaded ({type(error).__name__}). Check the address, and that the internet is on."
        ) from None
    return bytes(data)


def _read_bytes(data: bytes, path: Path, wanted: Wanted, split: str | None, encoding: str | None) -> Iterable[Record]:
    """Go by the content: a file's extension is often wrong."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(records.MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise BadData(f"cannot be read: {error}. Check the file.") from error
        check_size(len(data))
    if re.match(rb"\s*<(?:!doctype )?html", data, re.I):
        raise BadData("is a web page. Use the file itself: on GitHub, its Raw link.")
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, wanted, split)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise BadData("is an old or a password-protected Excel workbook. Save it as plain xlsx or CSV.")
    if data.startswith(b"version https://git-lfs"):
        raise BadData("is only a Git LFS pointer to the data. Fetch that with: git lfs pull")
    if data.startswith(b"PAR1"):
        refuse_split(split)
        return _numbered(_read_parquet(data))
    text = _text(data, encoding or _encoding(data))
    if re.match(r'\s*(?:\{\s*"|\[\s*[{\["\]])', text) or {".json", ".jsonl", ".ndjson"} & set(path.suffixes):
        return read_json(text, wanted, split)
    refuse_split(split)
    return read_delimited(text, wanted)


def _encoding(data: bytes) -> str:
    import chardet

    ranked = chardet.detect_all(
        data, True, max_bytes=records.MAX_BYTES, include_encodings=_ENCODINGS + _CODE_PAGES, compat_names=False
    )
    for guess in ranked:
        if guess["encoding"] in _ENCODINGS and guess["confidence"] >= max(0.001, ranked[0]["confidence"] / 2):
            return guess["encoding"]
    raise BadData('is not clearly UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or pass encoding=, as in "cp1250".')


def _text(data: bytes, encoding: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (LookupError, UnicodeError) as error:
        raise BadData(f"is not {encoding} text ({error}). Save it as UTF-8, or pass its encoding=.") from error
    if "\0" in text:
        raise BadData("holds a NUL byte, which is no text. Remove it, or save the file as UTF-8 CSV.")
    # Files that were joined together have a byte order mark at the start of each.
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")
    # Text copied from a chat keeps its code fence. Blanking that leaves the line numbers right.
    return fenced[1] if (fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.S)) else text


def _read_parquet(data: bytes) -> list[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet
    from datasets import Dataset

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        check_shape(file.metadata.num_rows, len(file.schema_arrow))
        check_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
        table = file.read([name for name in file.schema_arrow.names if not name.startswith("__index_level_")])
    except (pyarrow.ArrowException, OSError) as error:
        raise BadData(f"is no readable Parquet file ({error}). Download or save it again.") from error
    # A file that `datasets` wrote may hold images and JSON, which only it decodes.
    return list(Dataset(table)) if b"huggingface" in (table.schema.metadata or {}) else table.to_pylist()


def _load_dataset(name: str, split: str | None, subset: str | None) -> Any:
    import datasets

    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            return choose_part(saved, split) if isinstance(saved, Mapping) else saved
        find_token()
        return datasets.load_dataset(name, subset, split=split or "train")
    except BadData:
        raise
    except Exception as error:  # Its failures share no base class.
        raise BadData(
            f"could not be loaded as a dataset: {str(error).strip().rstrip('.')}. Check the name, subset= and split=; "
            "a private dataset needs HF_TOKEN, and a machine that is offline needs a file."
        ) from error
