"""Every ordinary way to save the same three rows, and the message for each way to get it wrong."""

import csv
import datetime
import functools
import gzip
import http.server
import io
import json
import threading

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.core.errors import KitError
from kit.data import load_rows, records

HEADER = ["question", "answer", "topic"]
CELLS = [
    ["Bond; James, Bond?", "007", "text"],
    ['Où est le "café"?\nDis-le, à 5 €', "null", "NA"],
    ["1/2?", "0,50", ""],
]
OBJECTS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
EXPECTED = [dict(zip(["prompt", "answer", "topic"], cells, strict=True)) for cells in CELLS]
FRAME = pd.DataFrame(OBJECTS)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def read_rows(source, **options):
    return list(load_rows(source, **options))


def table(rows=(HEADER, *CELLS), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(path, **options)

    return read


FILES = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "pipes.txt": table(delimiter="|"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "old Mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "byte order mark.csv": table().encode("utf-8-sig"),
    "Windows.csv": table(delimiter=";").encode("cp1252"),
    "Unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "unmarked UTF-16.csv": table().encode("utf-16-be"),
    "separator hint.csv": "sep=;\n" + table(delimiter=";"),
    "capitals.CSV": table([[" Question", "ANSWER ", "topic"], *CELLS]),
    "title.csv": table([["Questions", "", ""], ["Task", "a quiz"], [], HEADER, *CELLS]),
    "empty rows.csv": table([[], HEADER, CELLS[0], ["", " ", ""], [], *CELLS[1:], []]),
    "margins.csv": table([["", *row, ""] for row in (HEADER, *CELLS)]),
    "last comma left off.csv": table([HEADER, *CELLS[:2], CELLS[2][:2]]),
    "joined.csv": table([HEADER, CELLS[0]]) + "\ufeff" + table([HEADER, *CELLS[1:]]),
    "from a chat.csv": f"```csv\n{table()}```\n",
    "plain.xlsx": workbook(Quiz=[HEADER, *CELLS]),
    "notes and title.xlsx": workbook(Notes=[["Read me"]], Quiz=[["Quiz"], [], *([None, *r] for r in (HEADER, *CELLS))]),
    "workbook misnamed.csv": workbook(Quiz=[HEADER, *CELLS]),
    "array.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "questions": OBJECTS}),
    "splits.json": json.dumps({"test": OBJECTS[:1], "train": OBJECTS}),
    "by id.json": json.dumps(dict(enumerate(OBJECTS))),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{f"pandas {orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "split", "records")},
    "lines.jsonl": LINES,
    "lines misnamed.json": LINES,
    "PowerShell.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in OBJECTS),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "pandas.parquet": FRAME.set_axis([5, 3, 9]).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_gives_the_same_rows(read, name):
    assert read(name, FILES[name]) == EXPECTED


def test_sources_in_memory_and_folders(tmp_path):
    dataset = datasets.Dataset.from_list(OBJECTS)
    parts = datasets.DatasetDict(test=dataset.select([0]), train=dataset)
    parts.save_to_disk(tmp_path)
    for source in (OBJECTS, iter(OBJECTS), FRAME, FRAME.set_index("question"), dataset, parts, tmp_path, EXPECTED):
        assert read_rows(source) == EXPECTED


def test_a_web_address_is_read_like_a_file(tmp_path):
    (tmp_path / "quiz.csv").write_bytes(FILES["Windows.csv"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        assert read_rows(f"{address}/quiz.csv?token=secret") == EXPECTED
        with pytest.raises(KitError, match=r"gone\.csv answered HTTP 404"):
            read_rows(f"{address}/gone.csv?token=secret")
        with pytest.raises(KitError, match="is a web page"):
            read_rows(address)
        server.shutdown()


def test_a_hub_id_goes_through_load_dataset(tmp_path, monkeypatch):
    repo = tmp_path / "someone/quiz"
    (repo / "main").mkdir(parents=True)
    FRAME.to_parquet(repo / "main/test.parquet")
    (repo / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *a, **k: load(str(tmp_path / name), *a, cache_dir=tmp_path / "c", **k)
    )
    assert read_rows("someone/quiz", subset="main", split="test") == EXPECTED
    with pytest.raises(KitError, match=r"someone/quiz could not be loaded.*train.*split="):
        read_rows("someone/quiz", subset="main")


def test_a_workbook_gives_what_its_cells_show(read):
    values = [7, 42.0, 0.1 + 0.2, 0.25, datetime.date(2024, 3, 1), datetime.time(9, 45), True]
    data = workbook({"B2": "000", "B5": "0%"}, Quiz=[HEADER[:2], *(["?", value] for value in values)])
    assert [row["answer"] for row in read("a.xlsx", data)] == ["007", "42", "0.3", "25%", "2024-03-01", "9:45", "TRUE"]


def test_one_column_keeps_its_commas_and_bare_tabs_their_quotes(read):
    assert read("a.csv", 'prompt\nAdd 1, 2\n"Say ""hi"""\n') == [{"prompt": "Add 1, 2"}, {"prompt": 'Say "hi"'}]
    assert read("a.tsv", 'prompt\tanswer\n"Hi" in French?\tSalut\n') == [
        {"prompt": '"Hi" in French?', "answer": "Salut"}
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Сколько будет два плюс два?", "cp1251"), ("二たす二はいくつですか", "cp932"), ("Było", "cp1250")],
)
def test_another_code_page_is_never_guessed(read, text, encoding):
    data = f"prompt\n{text}\n".encode(encoding)
    with pytest.raises(KitError, match=r"is not clearly UTF-8.* encoding="):
        read("a.csv", data)
    assert read("a.csv", data, encoding=encoding) == [{"prompt": text}]


@pytest.mark.parametrize("text", ["café", "Größe?", "5 €", "It’s “fine”", "¿Qué año?", "20°C", "naïve", "São Paulo"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_short_western_text_is_read_rightly(read, text, encoding):
    assert read("a.csv", f"question,answer\n{text},1\n".encode(encoding)) == [{"prompt": text, "answer": "1"}]


@pytest.mark.parametrize("text", ["a\u200bb", "✓", "Where is my\xa0card?", "│ a │ b │", "x ≤ 3 ∧ y ≥ 2", "👨‍👩‍👧"])
def test_valid_utf8_is_never_taken_for_anything_else(read, text):
    assert read("a.csv", f"prompt\n{text}\n") == [{"prompt": text}]


FAULTS = {
    "stray comma.csv": ('question,answer\n"a\nb",1\nOne, two?,3\n', "line 4 does not fit the header"),
    "footer.csv": ("question,answer\na,1\nMade by me\n", "line 3 does not fit the header"),
    "totals.csv": ("question,answer\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
    "open quote.csv": ('question,answer\na,1\n"b,2\nc,3\n', "line 3 has a quotation mark"),
    "blank prompt.csv": ("Quiz\n\nquestion,answer\n,1\n", "line 4 has no usable prompt"),
    "unknown names.csv": ("Nr;Frage;Typ\n1;Wie viel?;text\n2;Wo?;zahl\n", 'has no column of.*prompt="Frage"'),
    "title and unknown names.csv": ("Questions\nFrage;Antwort\nWo?;Da\n", "line 2 does not fit the header"),
    "two prompts.csv": ("question,problem\na,b\n", 'has "question" and "problem", and each could be the prompt'),
    "twice.csv": ("question,answer,answer\na,1,2\n", 'line 1 names the column "answer" twice'),
    "cut in a letter.csv": ("prompt\néèà".encode()[:-1], "is not"),
    "nul.csv": ("prompt\na\0b\n", "(holds a NUL|is not clearly)"),
    "empty.csv": ("", "has no rows"),
    "wide.csv": (",".join(["prompt", *map(str, range(2000))]), "has more than 1,000 columns"),
    "cut off.jsonl": (LINES + '{"question": "a', "line 4 starts a row that is not valid JSON"),
    "cut off.json": ('[\n{"question": "a"},', "line 2 ends before the list is closed"),
    "number.json": ('[\n{"question": "a"},\n7]', "line 3 is 7"),
    "key twice.jsonl": ('{"prompt": "a", "prompt": "b"}', 'line 1 .*"prompt" is given twice'),
    "deep.jsonl": (LINES + '{"x": ' + "[" * 99 + "]" * 99 + "}", "line 4 .*nested more than 50"),
    "deeper.jsonl": (LINES + '{"x": ' + "[" * 99_999, "line 4 .*nested more than 50"),
    "half a pair.jsonl": ('{"prompt": "\\ud83d"}', "line 1 cannot be used"),
    "no chat.jsonl": ('{"prompt": [{"role": "user"}]}\n' + LINES, "line 1 has no usable prompt.*no chat message"),
    "two sheets.xlsx": (workbook(A=[HEADER, *CELLS], B=[HEADER, *CELLS]), 'has the parts "A" and "B".*split="A"'),
    "formula.xlsx": (workbook(A=[HEADER, ["1+1?", "=1+1"]]), "cell B2 is a formula that was never calculated"),
    "cut off.xlsx": (FILES["plain.xlsx"][:500], "is no readable xlsx"),
    "damaged.xlsx": (FILES["plain.xlsx"].replace(b"workbook.xml", b"workbook.bad"), "is no readable xlsx"),
    "old.xls": (b"\xd0\xcf\x11\xe0", "is an old .*Excel"),
    "cut off.parquet": (FILES["pandas.parquet"][:500], "is no readable Parquet"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_file_and_line(read, name):
    content, message = FAULTS[name]
    with pytest.raises(KitError, match=f"{name} {message}"):
        read(name, content)


def test_size_limits_see_through_compression(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 10_000)
    for data in (LINES * 100, gzip.compress(LINES.encode() * 100), workbook(A=[HEADER, *CELLS])):
        with pytest.raises(KitError, match="holds more than"):
            read("big", data)
    monkeypatch.setattr(records, "MAX_ROWS", 10)
    with pytest.raises(KitError, match="more than 10 rows"):
        read_rows(iter(lambda: "endless", None))


PIECES = [*'\n",;\t{}[]:1é', "prompt", "answer", '"prompt"', '{"prompt":', '"a"', "null", '"data":', '"columns":']


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=1), max_size=14).map(b"".join))
def test_any_bytes_give_prompts_or_a_refusal(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_bytes(data)
    try:
        rows = read_rows(path)
    except KitError as error:
        assert str(error).startswith(str(path))
    else:
        assert all(row["prompt"] for row in rows)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(st.sampled_from('a0,;|\t" \né'), max_size=6), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cell_survives_any_separator(tmp_path_factory, cells, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table([HEADER[:2], *([f"{cell}?", cell] for cell in cells)], delimiter=delimiter).encode())
    assert read_rows(path) == [{"prompt": f"{cell}?", "answer": cell} for cell in cells]
