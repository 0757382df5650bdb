"""Finds the images of chats: in a column, by placeholders, or in the parts of messages."""

import os
import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import pyarrow
from PIL import Image

from memopt.data import cells, chats, columns, jobs
from memopt.data.chats import Chat, Message
from memopt.data.media.listing import IMAGE_SUFFIXES
from memopt.data.tables import Table, normalize_name
from memopt.options import Options

_NAMES, _NO_COLUMN = ("images", "image"), "none"
# As LLaVA writes it, with a line of its own.
_PLACEHOLDER = "<image>"
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


def list_images(cell: Any) -> list[Any]:
    cell = cells.parse_nested(cell)
    return [
        each for each in (cell if isinstance(cell, list) else [cell]) if not cells.is_blank(each)
    ]


def _is_image(cell: Any) -> bool:
    if isinstance(cell, str | os.PathLike):
        text = os.fspath(cell)
        has_suffix = PurePath(text.strip()).suffix.lower() in IMAGE_SUFFIXES
        return text.startswith("data:image/") or has_suffix
    is_embedded = isinstance(cell, dict) and cell.keys() <= {"bytes", "path"} and bool(cell)
    return is_embedded or isinstance(cell, pyarrow.Scalar | Image.Image | bytes)


def _holds_images(table: Table, name: str) -> bool:
    first = [each for cell in cells.list_filled(table, name)[:100] for each in list_images(cell)]
    return bool(first) and all(map(_is_image, first))


def find_column(table: Table, options: Options) -> str | None:
    if name := normalize_name(options.get("image_column", "")):
        if name == _NO_COLUMN:
            return None
        jobs.require_columns(table, [name])
        return name
    texts, label = jobs.name_columns(options)
    free = [name for name in table.columns if name not in {*texts, label, *columns.KNOWN}]
    found = [name for name in free if name in _NAMES and any(map(list_images, table.columns[name]))]
    found = found or [name for name in free if _holds_images(table, name)]
    if len(found) > 1:
        jobs.ask_for(table, "--image-column", found)
    return found[0] if found else None


def _shows_image(message: Any, reads_placeholders: bool) -> bool:
    if not isinstance(message, dict):
        return False
    content = message.get("content", message.get("value"))
    if isinstance(content, str):
        # Elsewhere in a text, it may be a tag of SVG.
        return reads_placeholders and content.startswith(_PLACEHOLDER)
    return isinstance(content, list) and any(map(chats.is_image, content))


def has_images(table: Table, options: Options) -> bool:
    """A placeholder counts, so that a column that is missing does not go unnoticed."""
    return bool(find_column(table, options)) or any(
        _shows_image(message, "image_column" not in options)
        for name in table.columns
        if columns.holds_messages(table, name)
        for chat in map(cells.parse_nested, table.columns[name])
        for message in (chat if isinstance(chat, list) else [chat])
    )


def refuse_other_media(table: Table) -> None:
    for name in (name for name in _OTHER_MEDIA if name in table.columns):
        for row, cell in enumerate(table.columns[name]):
            if any(isinstance(each, str | dict | pyarrow.Scalar) for each in list_images(cell)):
                reason = f"it has '{name}', and a chat can hold only text and images"
                cells.refuse(table, row, f"{reason}; remove that column, or its rows")


def _split(message: Message, marker: re.Pattern[str]) -> list[Message]:
    """Its parts, with an image that has no source for each placeholder."""
    content = message["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    parts: list[Message] = []
    for part in content:
        if part["type"] == "image":
            parts.append(part)
            continue
        for place, text in enumerate(marker.split(part["text"])):
            parts += [{"type": "image"}] * bool(place) + [{"type": "text", "text": text}] * bool(
                text
            )
    return parts


def _find_parts(chat: Chat, placeholder: str) -> dict[int, list[Message]]:
    """Those of each message that has an image."""
    spelled = f"(?:{re.escape(_PLACEHOLDER)}|{re.escape(placeholder)})"
    marker = re.compile(rf"\n{spelled}\Z|{spelled}\n?")
    found: dict[int, list[Message]] = {}
    for place, message in enumerate(chat.messages):
        content = message["content"]
        if message["role"] == chats.ASSISTANT:
            if placeholder in (content or ""):
                raise ValueError(f"an answer holds {placeholder}, which stands for an image")
        elif isinstance(content, str) or chats.has_images(message):
            parts = _split(message, marker)
            found |= {place: parts} if any(map(chats.is_image, parts)) else {}
    return found


def place_images(chat: Chat, given: list[Any], placeholder: str) -> tuple[Chat, list[Any]]:
    """The chat as a template takes it, and its images in order. `given` are the column's."""
    found = _find_parts(chat, placeholder)
    if given and not found:
        # As TRL does.
        first = next((at for at, x in enumerate(chat.messages) if x["role"] == "user"), None)
        if first is None:
            raise ValueError("it has images, and no message of the user to put them in")
        text = chat.messages[first]["content"]
        found[first] = [{"type": "image"}] * len(given) + [{"type": "text", "text": text}] * bool(
            text
        )
    images = [
        part.get("image") for parts in found.values() for part in parts if chats.is_image(part)
    ]
    if (wanted := sum(each is None for each in images)) != len(given):
        raise ValueError(
            f"its messages have a place for {wanted} of the row's images, and it has {len(given)}"
        )
    rest, messages = iter(given), list(chat.messages)
    for place, parts in found.items():
        bare = [{"type": "image"} if chats.is_image(part) else part for part in parts]
        messages[place] = messages[place] | {"content": bare}
    return replace(chat, messages=messages), [next(rest) if x is None else x for x in images]


def count_images(messages: list[Message]) -> int:
    return sum(sum(map(chats.is_image, x["content"])) for x in messages if chats.has_images(x))
