"""Each way of saving a table gives the clean file's rows, or a message with the cause and line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from memopt.data.tables import normalize_name, read_table
from memopt.errors import MemoptError

EXPECTED = {"text", "label", "messages", "question"}
ROWS = [
    ["Café, or thé; it\u2019s 5 €", "NA"],
    ['She said "no"\n\nand left', "007"],
    [" 2024-01-02 ", "null"],
]
CLEAN = {"text": [text for text, _ in ROWS], "label": [label for _, label in ROWS]}
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def delimited(header=("text", "label"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(columns):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), data)
    return data.getvalue()


def workbook(**sheets):
    book, data = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


def archive(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in names:
            packed.writestr(name, CSV)
    return data.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_read(name, content, expected=EXPECTED, encoding=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(name, expected, encoding)

    return write_and_read


CSV, GRID = delimited(), [["text", "label"], *ROWS]
FORMS = {
    "clean.csv": CSV,
    "upper-case-suffix.CSV": CSV,
    "no-final-newline.csv": CSV.rstrip("\n"),
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": delimited(delimiter=";"),
    "pipes.csv": delimited(delimiter="|"),
    "tabs.csv": delimited(delimiter="\t"),
    "sep-line.csv": "sep=;\n" + delimited(delimiter=";"),
    "utf-16.csv": CSV.encode("utf-16"),
    "utf-16-big-endian.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "windows-1252.csv": CSV.encode("cp1252"),
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "spaced-quotes.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "blank-rows.csv": "\n,\n" + delimited(rows=[[], ROWS[0], ["", ""], [" "], *ROWS[1:], []]),
    "title.csv": "Support tickets\n" + CSV,
    "padded-title.csv": "Support tickets;\n;\n" + delimited(delimiter=";"),
    "letter-case-and-spaces.csv": delimited([" Text", "LABEL\xa0"]),
    "pandas-index.csv": delimited(["", "text", "label"], [[n, *r] for n, r in enumerate(ROWS)]),
    "empty-columns.csv": delimited(["text", "label", "", ""], [[*r, "", ""] for r in ROWS]),
    "trailing-delimiter.csv": delimited(rows=[[*row, ""] for row in ROWS]),
    "clean.tsv": delimited(delimiter="\t"),
    "all-quoted.tsv": delimited(delimiter="\t", quoting=csv.QUOTE_ALL),
    "objects.json": json.dumps(OBJECTS, indent=2),
    "utf-16.json": json.dumps(OBJECTS, ensure_ascii=False).encode("utf-16"),
    "columns.json": json.dumps(CLEAN),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in CLEAN.items()}),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "lines.json": JSON_LINES,
    "clean.jsonl": JSON_LINES,
    "list.jsonl": json.dumps(OBJECTS),
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "letter-case.jsonl": JSON_LINES.replace('"text"', '"Text "', 1),
    "split.json": json.dumps({"columns": ["text", "label"], "index": [0, 1, 2], "data": ROWS}),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.jsonl.bz2": bz2.compress(JSON_LINES.encode()),
    "packed.csv.XZ": lzma.compress(CSV.encode("utf-16")),
    "packed.jsonl.zst": pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "packed.zip": archive("rows/train.csv", "__MACOSX/rows/._train.csv"),
    "book.xlsx": workbook(rows=GRID),
    "titled.xlsx": workbook(empty=[], rows=[[], ["Tickets"], [], *([None, *row] for row in GRID)]),
    "clean.parquet": parquet(CLEAN),
    "pandas.parquet": parquet({**CLEAN, "__index_level_0__": [4, 7, 9]}),
}


@pytest.mark.parametrize("expected", [EXPECTED, ()], ids=["known-names", "other-names"])
@pytest.mark.parametrize("name", FORMS)
def test_form_gives_the_clean_table(read, name, expected):
    table = read(name, FORMS[name], expected)
    assert table.columns == CLEAN
    assert len(table.places) == len(ROWS)


LONG = "word, " * 100_000
CHAT = [{"role": "user", "content": "hi"}]
TAGGED = {"tokens": [["Ships", "to", "#"], ["Rome"]], "tags": [["O", "O", "B-X"], ["B-LOC"]]}
VALUES = {
    "tagged.txt": ("Ships O\nto O\n# B-X\n\n\nRome B-LOC", TAGGED),
    "tagged.tsv": ("Ships\tO\nto\tO\n#\tB-X\n\nRome\tB-LOC\n", TAGGED),
    "2003.txt": (
        "-DOCSTART- -X- O\n\nShips NNS O\r\nto TO O \n# SYM B-X\n \nRome NNP B-LOC\n",
        TAGGED,
    ),
    "numbered.iob2": ("# text = Ships\n1\tShips\tO\n2\tto\tO\n3\t#\tB-X\n\n1\tRome\tB-LOC", TAGGED),
    "universal.conllu": (
        "# sent_id = 1\n"
        + "".join(
            f"{head}\t_\t_\t0\tx\t_\t_\n"
            for head in ("1-2\tim\t_\t_", "1\tin\tin\tADP", "2\tdem\tder\tDET")
        ),
        {"tokens": [["in", "dem"]], "tags": [["ADP", "DET"]]},
    ),
    "two-words.txt": (
        "so long\nthank you\n\nsee you",
        {"text": ["so long", "thank you", "see you"]},
    ),
    "numbers.xlsx": (
        workbook(notes=[["made in May"]], rows=[["text", "label"], [7, 1.0], [0.5, None]]),
        {"text": ["7", "0.5"], "label": ["1", ""]},
    ),
    "bare-chats.jsonl": (f"{json.dumps(CHAT)}\n" * 2, {"messages": [CHAT, CHAT]}),
    "unlike-objects.parquet": (parquet({"a": [{"b": 1}, {"c": 2}]}), {"a": [{"b": 1}, {"c": 2}]}),
    "long-field.csv": (f'text,label\n"{LONG}",a\n', {"text": [LONG], "label": ["a"]}),
    "spaced.csv": ('text, label\na, "b, c"\nd, e', {"text": ["a", "d"], "label": ["b, c", "e"]}),
    "spaced-name.csv": ("text, label\n a,b\n", {"text": [" a"], "label": ["b"]}),
    "title-with-comma.csv": ("Tickets, May\ntext,label\na,b\n", {"text": ["a"], "label": ["b"]}),
    "empty-cell.csv": ("text,label\na,\n", {"text": ["a"], "label": [""]}),
    "one-column.csv": ('text\na, b\n"c, d"\ne; f\n', {"text": ["a, b", "c, d", "e; f"]}),
    "one-column-title.csv": ("Notes\n\ntext\na, b\nc, d\n", {"text": ["a, b", "c, d"]}),
    "one-unknown-column.csv": ("Note\na, b\nc\nd\n", {"note": ["a, b", "c", "d"]}),
    "known-title.csv": ("Text\n\ntext,label\na,b\n", {"text": ["a"], "label": ["b"]}),
    "known-label.csv": ("text,label\na,label\n", {"text": ["a"], "label": ["label"]}),
    "bare-quotes.tsv": (
        'text\tlabel\n"Hi" she said\ta\n"open\tb\n"whole"\tc\n',
        {"text": ['"Hi" she said', '"open', '"whole"'], "label": ["a", "b", "c"]},
    ),
    "bare-inner-quote.tsv": (
        'text\tlabel\n5" disk\ta\n"whole"\tb\n',
        {"text": ['5" disk', '"whole"'], "label": ["a", "b"]},
    ),
    "lines.txt": ('a, "b\r\n \r\n c\u2028d\n', {"text": ['a, "b', " c\u2028d"]}),
    "types.jsonl": ('{"a": [1], "b": 2}\n{"a": {"c": 1}}', {"a": [[1], {"c": 1}], "b": [2, None]}),
    "types.parquet": (parquet({"A": [CHAT, None], "b": [1, 2]}), {"a": [CHAT, None], "b": [1, 2]}),
    "one-row.jsonl": ('{"tokens": ["a"], "tags": [1]}', {"tokens": [["a"]], "tags": [[1]]}),
    "one-row.json": ('{"text": "a", "label": 1}', {"text": ["a"], "label": [1]}),
    "one-chat.json": (json.dumps({"messages": CHAT}), {"messages": [CHAT]}),
    "chat-column.json": (json.dumps({"messages": [CHAT, CHAT]}), {"messages": [CHAT, CHAT]}),
}


@pytest.mark.parametrize("name", VALUES)
def test_cells_are_kept_as_written(read, name):
    content, columns = VALUES[name]
    assert read(name, content).columns == columns


REFUSALS = {
    "too-many.csv": ("text,label\na,b\nc, d,e\n", ", line 3: has 3 fields, but the header"),
    "shifted.csv": ("text,label\na,b\nc,d\ne, f,\n", ", line 4: has 3 fields"),
    "too-few.csv": ('text,label\n"a\nb",c\nd\n', ", line 4: has 1 field, but the header"),
    "unclosed.csv": ('text,label\na,b\n"c,d\ne,f\n', ", line 3: has a quote that is not closed"),
    "closed-later.csv": ('text,label\n"a,b\n"c, d",e\n', ", line 2: has a quote"),
    "unclosed.tsv": ('text\tlabel\n"a ""b"""\tc\n"d\te\n', ", line 3: has a quote"),
    "two-readings.tsv": ('text\tlabel\n"a\tb\nc"\td\n', ", line 3: could be a row, or part"),
    "duplicate.csv": ("text,Text \na,b\n", ", line 1: has 2 columns named 'text'"),
    "nameless.csv": ("text,,label\na,b,c\n", ", line 2: has a value in column 2"),
    "no-header.csv": ("Where is it?,lost\nHi,other\n", ", line 1: there is no header"),
    "no-header-numbers.csv": ("good,1\nbad,0\n", ", line 1: there is no header"),
    "no-header-known-label.csv": ("why,question\nhow,question\n", ", line 1: there is no header"),
    "two-headers.csv": ("note,kind\nhello,text\nbye,call\n", ", line 1: either this line or"),
    "late-known-label.csv": ("note,kind\na,b\n\nhi,text\nc,d\n", ", line 1: either this line or"),
    "title-or-column.csv": ("Text\ntext,kind\na,b\n", ", line 1: either this line or line 2"),
    "title-or-prose.csv": ("Note\na, b\nc, d\n", ", line 1: either this line or line 2"),
    "joined.csv": ("text,label\na,b\ntext,label\nc,d\n", ", line 3: repeats the header"),
    "no-rows.csv": ("text,label\n,\n", ": has no rows"),
    "empty.csv": ("", ": is empty"),
    "only-bom.csv": ("\ufeff", ": is empty"),
    "blank.csv": ("\n,,\n", ": is empty"),
    "mixed-encodings.csv": ("text\né è\n".encode() + b"\xe9\n", ", line 3: has bytes that"),
    "no-bom.csv": ("text\na\n".encode("utf-16-le"), ", line 1: has a zero byte"),
    "table.txt": ("text\tlabel\na\tb\n", ", line 1: is a table's header"),
    "blank.txt": ("\n \n", ": has no rows"),
    "invalid.json": ('[\n{"text": "a"},\n{text}\n]', ", line 3: invalid JSON"),
    "comment.jsonl": (
        "// a\n{}",
        ", line 1: invalid JSON: Expecting value at column 1, near: // a",
    ),
    "cut-short.jsonl": ('{"a": 1}\n{"a": 2\n{"a": 3}\n', ", line 2: invalid JSON"),
    "not-object.jsonl": ('{"a": 1}\n\n[2]\n', ", line 3: is not an object"),
    "not-object.json": ('["a"]', ", row 1: is not an object"),
    "repeated-key.json": ('[{"a": 1}, {"a": 1, "a": 2}]', ", row 2: has the key 'a' twice"),
    "duplicate.jsonl": ('{"a": 1, "A": 2}', ", line 1: has 2 columns named 'a'"),
    "unequal.json": ('{"a": [1], "b": [1, 2]}', ": has columns of different lengths"),
    "splits.json": (json.dumps({"train": OBJECTS, "test": OBJECTS}), ": has several lists"),
    "two-readings.json": (json.dumps({"label": [1, 2, 3], "data": OBJECTS}), ": could be columns"),
    "nested.json": (json.dumps({"result": {"data": OBJECTS}}), ": has no list of rows"),
    "no-rows.json": ("[]", ": has no rows"),
    "invalid.parquet": (CSV, ": is not valid Parquet"),
    "duplicate.parquet": (parquet({"a": [1], "A": [2]}), ": has 2 columns named 'a'"),
    "no-rows.parquet": (parquet({"a": []}), ": has no rows"),
    "book.xlsx": (b"PK\3\4", ": is not a spreadsheet that can be read"),
    "sheets.xlsx": (workbook(train=GRID, test=GRID), ": has several sheets (train, test)"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], ": cannot be unpacked"),
    "plain.csv.xz": (CSV, ": cannot be unpacked"),
    "two.zip": (archive("a.csv", "b.csv"), ": holds 2 files"),
    "binary.csv": (random.Random(0).randbytes(2000), ": is binary"),
    "cut-utf-8.csv": ("text\nОтличный товар\n".encode()[:-2], ", line 2: has bytes that are not"),
    "too-short.csv": ("text\nżółć\n".encode("cp1250"), ": is not UTF-8, and too like several"),
    "ragged.conll": ("Oslo B-LOC\nis\nfar O\n", ", line 2: has 1 fields"),
    "table.xml": ("<a/>", ": has an unknown format"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal_names_the_file_the_line_and_the_cause(read, name):
    content, message = REFUSALS[name]
    with pytest.raises(MemoptError) as refusal:
        read(name, content)
    assert str(refusal.value).startswith(name + message)


SENTENCES = {
    "cp1251": ["Посылка пришла вовремя и целой", "Чайник перестал работать через неделю"],
    "gbk": ["包裹准时送到，完好无损", "水壶用了一个星期就坏了"],
    "euc_kr": ["소포가 제시간에 무사히 도착했습니다", "주전자가 일주일 만에 고장났어요"],
    "cp1250": ["Zásilka přišla včas a v pořádku", "Konvice přestala po týdnu fungovat, špatné"],
    "cp932": ["荷物は時間どおりに届きました", "やかんは一週間で壊れました"],
    "cp1252": ["Le colis est arrivé à l\u2019heure", "La bouilloire a cessé de chauffer"],
}


@pytest.mark.parametrize("plain_rows", [0, 20_000])
@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_legacy_encoding_is_found_and_shown(read, encoding, plain_rows, capsys):
    texts = ["it came on time"] * plain_rows + SENTENCES[encoding] * 6
    table = read("a.csv", "\n".join(["text", *texts]).encode(encoding))
    assert table.columns == {"text": texts}
    assert f"--encoding if this is garbled: {SENTENCES[encoding][0]}" in capsys.readouterr().err


def test_an_encoding_can_be_given(read):
    for encoding in ("cp1250", "utf-16-le"):
        assert read("a.csv", "text\nżółć".encode(encoding), encoding=encoding).columns == {
            "text": ["żółć"]
        }
    with pytest.raises(MemoptError, match="line 2: has bytes that are not ascii"):
        read("a.csv", "text\nżółć", encoding="ascii")
    with pytest.raises(MemoptError, match="--encoding takes a name such as"):
        read("a.csv", CSV, encoding="base64")


def test_unpacking_stops_at_its_limit(read, monkeypatch):
    monkeypatch.setattr("memopt.data.files._MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(MemoptError, match="unpacks to more than"):
        read("a.txt.gz", gzip.compress(b"a" * 1001))


def test_missing_file_and_folder_are_refused(tmp_path):
    with pytest.raises(MemoptError, match=r"absent\.csv: no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(MemoptError, match="is a folder"):
        read_table(tmp_path)


def test_places_count_the_lines_that_an_editor_shows(read):
    table = read("a.csv", "sep=,\nTitle\n\n" + CSV)
    assert table.places == ["line 5", "line 6", "line 9"]
    assert table.describe(2) == "a.csv, line 9"
    assert read("a.jsonl", '\n{"a": 1}\n\n{"a": 2}').places == ["line 2", "line 4"]
    assert read("a.txt", "a\n\nb").places == ["line 1", "line 3"]
    assert read("a.parquet", parquet(CLEAN)).describe(1) == "a.parquet, row 2"


def test_names_are_normalized():
    assert normalize_name(" Input - Text ") == "input_text"
