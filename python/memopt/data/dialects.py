"""Finds out, from a few made-up chats, how a chat template wants its messages and ends a turn."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from memopt.data.chats import ASSISTANT, REASONING, Message

# Takes messages, whether to open the assistant's turn, and the template's variables.
Render = Callable[[list[Message], bool, dict[str, Any]], str]

ANSWER = "Zanswer"
_ASKED: Message = {"role": "user", "content": "Zquestion0"}
_ANSWERED: Message = {"role": ASSISTANT, "content": ANSWER}
_FUNCTION = {"name": "zfunction", "arguments": {"zkey": "Zvalue"}}
_CALL = {"id": "call00001", "type": "function", "function": _FUNCTION}
_CALLED: Message = {"role": ASSISTANT, "content": None, "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Zresult", "name": "zfunction", "tool_call_id": "call00001"}
_PARAMETERS = {"type": "object", "properties": {"zkey": {"type": "string", "description": "z"}}}
_TOOL = {"name": "zfunction", "description": "Zdescription", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
# A template that is given what it does not expect prints Python's values, or escapes twice.
_MISPRINT = re.compile(r"None|null|\\\"|\{'")


@dataclass(frozen=True)
class Form:
    """How messages are handed to a template."""

    # Content as a list of parts, as templates for images have it.
    has_parts: bool = False
    # A call's arguments as JSON text.
    spells_arguments: bool = False
    # What may stand for no content beside a call, best first.
    blanks: tuple[str | None, ...] = ("",)

    def adapt(self, message: Message) -> Message:
        content = message["content"]
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._adapt_call, message["tool_calls"]))}
            content = content if content or content in self.blanks else self.blanks[0]
        if self.has_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        return message | {"content": content}

    def _adapt_call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if not self.spells_arguments or isinstance(arguments, str):
            return call
        spelled = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": spelled}}


class Dialect:
    def __init__(self, render: Render, marker: re.Pattern[str]) -> None:
        self._render, self._marker = render, marker
        self.form = Form()
        if not self._prints_answers() and self._prints_answers(Form(has_parts=True)):
            self.form = Form(has_parts=True)
        self.form = self._choose_form_of_calls()
        asked, answered = self._try([_ASKED], prompts=True), self._try([_ASKED, _ANSWERED])
        tail = answered.partition(ANSWER)[2]
        # What follows a last answer and is not the assistant's: the start of another turn.
        self.surplus = ""
        if asked.endswith(tail) and (first := marker.search(tail)):
            self.surplus = tail[first.end() :].lstrip()
        # What ends an answer. Some templates have nothing there.
        self.closing = tail.removesuffix(self.surplus).strip()

    def _try(
        self,
        messages: list[Message],
        form: Form | None = None,
        prompts: bool = False,
        **variables: Any,
    ) -> str:
        """Nothing, if the template refuses."""
        try:
            return self._render(list(map((form or self.form).adapt, messages)), prompts, variables)
        except Exception:
            return ""

    def _prints_answers(self, form: Form | None = None) -> bool:
        return ANSWER in self._try([_ASKED, _ANSWERED], form)

    def _choose_form_of_calls(self) -> Form:
        sound = []
        for spells, blank in product((False, True), ("", None)):
            form = replace(self.form, spells_arguments=spells, blanks=(blank,))
            call = self._try([_ASKED, _CALLED], form, tools=_TOOLS).partition(_ASKED["content"])[2]
            if "Zvalue" in call and not _MISPRINT.search(call):
                sound.append((spells, blank))
        if not sound:
            return self.form
        blanks = tuple(blank for spells, blank in sound if spells == sound[0][0])
        return replace(self.form, spells_arguments=sound[0][0], blanks=blanks)

    def list_omissions(self) -> list[str]:
        """The parts of a chat that the template takes, and does not print."""
        system = self._try([{"role": "system", "content": "Zsystem"}, _ASKED], prompts=True)
        tooled = self._try([_ASKED, _CALLED, _RESULT], prompts=True, tools=_TOOLS)
        thought = self._try([_ASKED, _ANSWERED | dict.fromkeys(REASONING, "Zthought")])
        # One that opens a thought has it put back, if it cuts it.
        opens = self._try([_ASKED], prompts=True).rstrip().endswith("<think>")
        traces = {
            "reasoning": (thought * (not opens), "Zthought"),
            "system turns": (system, "Zsystem"),
            "tools": (tooled, "Zdescription"),
            "tool calls": (tooled, "Zvalue"),
            "tool results": (tooled, "Zresult"),
        }
        return [part for part, (text, trace) in traces.items() if text and trace not in text]

    def find_next_marker(self, follows_call: bool) -> str:
        """The token that opens the next turn, which ends an answer that nothing else closes."""
        turn, reply = (_CALLED, _RESULT) if follows_call else (_ANSWERED, _ASKED)
        short, long = self._try([_ASKED, turn]), self._try([_ASKED, turn, reply])
        # A turn may start differently once it is past, but it ends as before.
        _, ending, after = long.rpartition(short[-len(ANSWER) :]) if short else ("", "", "")
        opening = self._marker.match(after) if ending else None
        return opening[0] if opening else ""
