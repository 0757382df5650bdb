"""What the package tells the user, on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


def say(text: str, end: str = "\n") -> None:
    # A closed pipe or terminal must not keep a run from saving.
    with suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)


def quote(text: str, longest: int = 300) -> str:
    """A user's text as one line, which cannot steer a terminal."""
    if len(text) > longest:
        text = f"{text[: longest // 2]} … {text[-longest // 2 :]}"
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


@contextmanager
def hiding(logger: str, words: str) -> Iterator[None]:
    """Drops a library's messages that have these words, where they would mislead."""

    def keeps(record: logging.LogRecord) -> bool:
        return words not in str(record.msg)

    with ExitStack() as undo:
        logging.getLogger(logger).addFilter(keeps)
        undo.callback(logging.getLogger(logger).removeFilter, keeps)
        yield
