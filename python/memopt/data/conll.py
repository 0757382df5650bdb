"""Reads tagged sentences that have a word on each line, and a blank line between them."""

import re
from collections import Counter

from memopt.data.files import TableError

_SPAN_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_CAPITAL_TAG = re.compile(r"[^a-z\s]+")
_UNIVERSAL_FIELDS = 10

# The fields of each word, by its line.
_Sentence = dict[int, list[str]]


def _split_sentences(text: str) -> list[_Sentence]:
    sentences: list[_Sentence] = [{}]
    for number, line in enumerate(text.split("\n"), 1):
        # A word may be any other kind of space.
        fields = re.split(r" *\t *" if "\t" in line.strip() else " +", line.strip(" \t"))
        if not line.strip() or fields[0] == "-DOCSTART-":
            sentences.append({})
        elif sentences[-1] or not _is_comment(line, fields):
            sentences[-1][number] = fields
    return [each for each in sentences if each]


def _is_comment(line: str, fields: list[str]) -> bool:
    """A sentence may also start with the word "#"."""
    return line.startswith("# ") and (" = " in line or not _CAPITAL_TAG.match(fields[-1]))


def looks_tagged(text: str) -> bool:
    """Nearly all lines must, so that a file with a damaged one is refused and not read as prose."""
    sentences = _split_sentences(text[:100_000])
    words = [fields for sentence in sentences for fields in sentence.values()]
    if not words or max(map(len, sentences)) < 2:
        return False
    width = Counter(map(len, words)).most_common(1)[0][0]
    tags = [fields[-1] for fields in words if len(fields) == width > 1]
    spans = [tag for tag in tags if _SPAN_TAG.fullmatch(tag)]
    capitals = [tag for tag in tags if _CAPITAL_TAG.fullmatch(tag)]
    has_capitals = len(sentences) > 1 and 2 * sum(map(str.isupper, capitals)) > len(capitals)
    return max(len(spans), len(capitals) * has_capitals) >= 0.8 * len(words)


def read_conll(text: str) -> tuple[dict[str, list[list[str]]], list[str]]:
    """A line starts with its word and ends with its tag. CoNLL-U has them second and fourth."""
    sentences = _split_sentences(text)
    widths = Counter(len(fields) for sentence in sentences for fields in sentence.values())
    width = max(widths, key=widths.__getitem__, default=0)
    for sentence in sentences:
        for number, fields in sentence.items():
            if len(fields) != width or width < 2:
                cause = f"has {len(fields)} fields, and a tagged word here has {max(width, 2)}"
                raise TableError(cause, f"line {number}")
    places = [f"line {min(sentence)}" for sentence in sentences]
    rows = [list(sentence.values()) for sentence in sentences]
    is_numbered = width > 2 and all(re.fullmatch(r"[01](-\d+)?", row[0][0]) for row in rows)
    word, tag = int(is_numbered), -1
    if is_numbered and width == _UNIVERSAL_FIELDS:
        # Ranges such as 1-2 repeat the words below them.
        rows, tag = [[fields for fields in row if fields[0].isdigit()] for row in rows], 3
    columns = {"tokens": word, "tags": tag}
    return {
        name: [[fields[index] for fields in row] for row in rows] for name, index in columns.items()
    }, places
