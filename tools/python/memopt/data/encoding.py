"""Turns a table into token ids and labels, for each task."""

from dataclasses import dataclass
from typing import Any

from memopt.data import cells
from memopt.data.tables import Table
from memopt.data.tasks import Job, Task, require_columns
from memopt.errors import MemoptError

IGNORED = -100
# The characters of a text that the loss is on.
Spans = list[tuple[int, int]]


@dataclass
class Encoded:
    """Rows of unequal length, by the name of the model's argument."""

    columns: dict[str, list[Any]]
    truncated: int = 0


@dataclass(frozen=True)
class Encoder:
    job: Job
    tokenizer: Any
    max_length: int
    classes: list[str]

    def encode(self, table: Table) -> Encoded:
        require_columns(table, [*self.job.texts, self.job.label])
        return {
            Task.CLASSIFICATION: self._encode_classified,
            Task.TAGGING: self._encode_tagged,
            Task.MASKED_LM: self._encode_plain,
            Task.CAUSAL_LM: self._encode_continued,
            Task.CHAT: self._encode_chats,
            Task.SEQ2SEQ: self._encode_pairs,
        }[self.job.task](table)

    def _tokenize(self, *texts: Any, **options: Any) -> tuple[Any, set[int]]:
        """Also gives the rows that were too long."""
        tokens = self.tokenizer(*texts, truncation=True, max_length=self.max_length, **options)
        if tokens.encodings:
            return tokens, {row for row, each in enumerate(tokens.encodings) if each.overflowing}
        whole = self.tokenizer(*texts, verbose=False, **options)["input_ids"]
        return tokens, {row for row, ids in enumerate(whole) if len(ids) > self.max_length}

    def _index_classes(self, table: Table) -> list[list[int]]:
        assert self.job.label is not None
        rows = cells.read_classes(table, self.job.label, self.job.task == Task.TAGGING)
        indices = {name: index for index, name in enumerate(self.classes)}
        for row, names in enumerate(rows):
            for name in set(names) - indices.keys():
                cells.refuse(table, row, f"the training data has no label '{name}'")
        return [[indices[name] for name in names] for names in rows]

    def _encode_classified(self, table: Table) -> Encoded:
        *others, last = self.job.texts
        first = [cells.join_texts(table, others)] if others else []
        tokens, cut = self._tokenize(*first, cells.read_texts(table, last))
        names = ["input_ids", "attention_mask", *["token_type_ids"] * bool(others)]
        columns = {name: tokens[name] for name in names if name in tokens}
        labels = [row[0] for row in self._index_classes(table)]
        return Encoded(columns | {"labels": labels}, len(cut))

    def _encode_tagged(self, table: Table) -> Encoded:
        """A word's label goes on its first token."""
        words = [list(map(str, row)) for row in cells.read_lists(table, self.job.texts[0])]
        tokens, cut = self._tokenize(words, is_split_into_words=True)
        labels = []
        for row, tags in enumerate(self._index_classes(table)):
            if len(tags) != len(words[row]):
                cells.refuse(table, row, f"{len(words[row])} words have {len(tags)} labels")
            owners = tokens.word_ids(row)
            labels.append(
                [
                    IGNORED if word in (None, before) else tags[word]
                    for before, word in zip([None, *owners], owners, strict=False)
                ]
            )
        return Encoded(_keep_inputs(tokens) | {"labels": labels}, len(cut))

    def _encode_plain(self, table: Table) -> Encoded:
        tokens, cut = self._tokenize(cells.join_texts(table, self.job.texts))
        return Encoded(_keep_inputs(tokens), len(cut))

    def _encode_pairs(self, table: Table) -> Encoded:
        assert self.job.label is not None
        sources, cut = self._tokenize(cells.join_texts(table, self.job.texts))
        targets, also = self._tokenize(text_target=cells.read_texts(table, self.job.label))
        return Encoded(_keep_inputs(sources) | {"labels": targets["input_ids"]}, len(cut | also))

    def _encode_continued(self, table: Table) -> Encoded:
        tokenizer, texts = self.tokenizer, cells.join_texts(table, self.job.texts)
        starts = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        first, last = tokenizer.bos_token if starts else "", tokenizer.eos_token or ""
        pairs = [("", text) for text in texts]
        if self.job.label:
            pairs = list(zip(texts, cells.read_texts(table, self.job.label), strict=True))
        rows = []
        for prompt, answer in pairs:
            touches = prompt[-1:].strip() and answer[:1].strip()
            before = first + prompt + ("\n" if touches else "")
            rows.append((before + answer + last, [(len(before), len(before + answer + last))]))
        return self._encode_spans(rows)

    def _encode_chats(self, table: Table) -> Encoded:
        if not self.tokenizer.chat_template:
            raise MemoptError(
                f"{self.tokenizer.name_or_path} has no chat template; "
                "take an instruct model, or give prompts and completions"
            )
        if self.job.label is None:
            chats = cells.read_conversations(table, self.job.texts[0])
        else:
            answers = cells.read_texts(table, self.job.label)
            chats = [
                [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
                for asked, answer in zip(
                    cells.join_texts(table, self.job.texts), answers, strict=True
                )
            ]
        return self._encode_spans([self._render(table, *each) for each in enumerate(chats)])

    def _render(self, table: Table, row: int, chat: list[dict[str, Any]]) -> tuple[str, Spans]:
        def render(count: int, prompts: bool = False) -> str:
            return str(
                self.tokenizer.apply_chat_template(
                    chat[:count], tokenize=False, add_generation_prompt=prompts
                )
            )

        text, spans = render(len(chat)), []
        for turn, message in enumerate(chat):
            if turn > 0 and message["role"] == "assistant":
                before, through = render(turn, prompts=True), render(turn + 1)
                if not (text.startswith(before) and text.startswith(through)):
                    reason = "the chat template rewrites earlier turns; give each answer a row"
                    cells.refuse(table, row, reason)
                spans.append((len(before), len(through)))
        return text, spans

    def _encode_spans(self, rows: list[tuple[str, Spans]]) -> Encoded:
        """Causality hides padding on the right, so there is no mask."""
        texts = [text for text, _ in rows]
        tokens, cut = self._tokenize(texts, add_special_tokens=False, return_offsets_mapping=True)
        labels = [
            [
                token if any(start < end <= stop for start, stop in spans) else IGNORED
                for token, (_, end) in zip(ids, offsets, strict=True)
            ]
            for ids, offsets, (_, spans) in zip(
                tokens["input_ids"], tokens["offset_mapping"], rows, strict=True
            )
        ]
        return Encoded({"input_ids": tokens["input_ids"], "labels": labels}, len(cut))


def _keep_inputs(tokens: Any) -> dict[str, list[Any]]:
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}
