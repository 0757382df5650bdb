"""A chat trains as its template renders it, with the loss on the assistant's tokens."""

import datetime
import json
import re
from functools import cache
from importlib.metadata import files
from itertools import groupby, product
from pathlib import Path

import memopt
import pytest
import transformers
from memopt.data import jobs, labels, tables, tokens
from memopt.data.encoding import Encoder
from memopt.data.tasks import Task

from rows import IGNORED, decode_losses, make_byte_tokenizer, prepare, unpad, write_records

TEMPLATES = {path.stem: Path(path.locate()) for path in files("trl") if path.suffix == ".jinja"}
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "forecast", "description": "Tomorrow's weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "forecast", "arguments": {"town": "Bergen"}}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": CALLED}


def say(role, content, **others):
    return {"role": role, "content": content, **others}


PLAIN = [
    say("system", "Be brief."),
    say("user", "Name a bird."),
    say("assistant", "A wren."),
    say("user", "One more?"),
    say("assistant", "A finch."),
]
CALLING = [
    *PLAIN[:3],
    say("user", "Will it rain?"),
    say("assistant", None, tool_calls=[CALL]),
    say("tool", "Showers all day", name="forecast", tool_call_id=CALL["id"]),
    say("assistant", "Yes, take a coat."),
]


@cache
def load_bytes():
    return make_byte_tokenizer(bos_token="<s>", eos_token="</s>")


def render(chat, **options):
    """Whatever transformers gives, in each way in which templates want their messages."""
    found = []
    for blank, has_parts, is_spelled in product(("", None), (False, True), (False, True)):
        called = CALLED | {"arguments": json.dumps(CALLED["arguments"])} if is_spelled else CALLED
        messages = [each | {"content": each["content"] or blank} for each in chat]
        for each in messages:
            if has_parts and each["content"] is not None:
                each["content"] = [{"type": "text", "text": each["content"]}]
            if "tool_calls" in each:
                each["tool_calls"] = [CALL | {"function": called}]
        try:
            found.append(load_bytes().apply_chat_template(messages, tokenize=False, **options))
        except Exception:
            continue
    return found


def find_runs(marks):
    runs = ([*run] for is_on, run in groupby(range(len(marks)), marks.__getitem__) if is_on)
    return [slice(run[0], run[-1] + 1) for run in runs]


def encode(template, chat, **columns):
    """For each run of tokens that has the loss: the text before it, and its own."""
    tokenizer = load_bytes()
    tokenizer.chat_template = TEMPLATES[template].read_text()
    cells = {name: [cell] for name, cell in {"messages": chat, **columns}.items()}
    job, now = jobs.Job(Task.CHAT, ["messages"], None), datetime.datetime.now()
    encoder = Encoder(job, tokens.Tokenizer(tokenizer, 2**20), labels.Classes([]), now)
    rows = next(encoder.encode(tables.Table("rows.jsonl", cells, ["line 7"]), {})).columns
    found = []
    for ids, marks in zip(rows["input_ids"], rows["labels"], strict=True):
        for run in find_runs([mark != IGNORED for mark in marks]):
            assert marks[run] == ids[run]
            found.append((tokenizer.decode(ids[: run.start]), tokenizer.decode(ids[run])))
    return found


@pytest.mark.parametrize("chat", [PLAIN, CALLING], ids=["plain", "calling"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_answer_trains_after_the_prompt_that_asks_for_it(template, chat):
    tools = {"tools": TOOLS} if chat is CALLING else {}
    places = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    try:
        found = encode(template, chat, **tools)
    except memopt.MemoptError as error:
        assert "rows.jsonl, line 7: the chat template rejects it" in str(error)
        assert not all(render(chat[: place + 1], **tools) for place in places)
        return
    assert len(found) == len(places)
    for place, (context, answer) in zip(places, found, strict=True):
        assert context in render(chat[:place], add_generation_prompt=True, **tools)
        wholes, own = render(chat[: place + 1], **tools), chat[place]["content"] or "Bergen"
        assert answer.count(own) == any(own in whole for whole in wholes)
        assert not any(each["content"] in answer for each in chat[:place] if each["content"])
        # What closes the answer trains with it.
        ending = answer.rpartition(own)[2].strip()
        assert ending and any(
            ending in text for text in (*wholes, *render(chat + PLAIN[1:2]), "</s>")
        )


# For other families, TRL marks a part of the prompt, or closes a past answer as no model does.
MARKED_AS_GENERATED = r"((cohere|deepseekv3|gemma|glm|llama|mistral|qwen2|smollm).*|qwen3)_training"


@pytest.mark.parametrize(
    "template", [name for name in TEMPLATES if re.match(MARKED_AS_GENERATED, name)]
)
def test_the_loss_is_where_trl_marks_it(template):
    found = encode(template, PLAIN[1:])
    marked = load_bytes().apply_chat_template(PLAIN[1:], return_assistant_tokens_mask=True)
    expected = [marked["input_ids"][run] for run in find_runs(marked["assistant_masks"])]
    assert [answer for _, answer in found] == list(map(load_bytes().decode, expected))


def share(message):
    speaker = {"user": "human", "assistant": "gpt"}.get(message["role"], message["role"])
    return {"from": speaker, "value": message["content"]}


def split_content(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


END = "<|im_end|>\n"
BOTH, LAST = f"A wren.{END}A finch.{END}", f"A finch.{END}"
UNWEIGHTED = [*PLAIN[:2], PLAIN[2] | {"weight": 0}, *PLAIN[3:]]
LAYOUTS = {
    "messages": ({"messages": PLAIN}, BOTH),
    "sharegpt": ({"id": "7", "conversations": list(map(share, PLAIN))}, BOTH),
    "a system column": ({"system": "Be brief.", "conversations": [*map(share, PLAIN[1:])]}, BOTH),
    "parts": ({"messages": list(map(split_content, PLAIN))}, BOTH),
    "developer": ({"messages": [say("developer", "Be brief."), *PLAIN[1:]]}, BOTH),
    "as text": ({"messages": json.dumps(PLAIN)}, BOTH),
    "weights": ({"messages": UNWEIGHTED}, LAST),
    "a completion": ({"prompt": PLAIN[:-1], "completion": PLAIN[-1:]}, LAST),
    "a completion as text": ({"prompt": PLAIN[:-1], "completion": "A finch."}, LAST),
    "with its end": ({"messages": [*PLAIN[:-1], say("assistant", "A finch.<|im_end|>")]}, BOTH),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_templates_ids(layout, chat_model, tmp_path):
    record, learned = LAYOUTS[layout]
    prepared = prepare(chat_model, write_records(tmp_path / "rows.jsonl", [record]))
    expected = transformers.AutoTokenizer.from_pretrained(chat_model).apply_chat_template(PLAIN)
    assert unpad(prepared, "input_ids") == [(expected["input_ids"],)]
    assert decode_losses(prepared)[0][1] == learned


SPELLED = CALLED | {"arguments": json.dumps(CALLED["arguments"])}
ASKING = [say("user", "Will it rain?"), *CALLING[-3:]]
CALLS = {
    "transformers": {"messages": ASKING, "tools": TOOLS},
    "trl": {"messages": ASKING, "tools": json.dumps(TOOLS)},
    "openai": {
        "messages": [
            ASKING[0],
            {"role": "assistant", "tool_calls": [CALL | {"function": SPELLED}]},
            *ASKING[2:],
        ],
        "tools": TOOLS,
        "parallel_tool_calls": False,
    },
    "openai's functions": {
        "messages": [
            ASKING[0],
            {"role": "assistant", "function_call": SPELLED},
            ASKING[2] | {"role": "function"},
            ASKING[3],
        ],
        "functions": [FUNCTION],
    },
}


@pytest.mark.parametrize("layout", CALLS)
def test_tools_reach_a_given_template(layout, chat_model, tmp_path):
    data = write_records(tmp_path / "rows.jsonl", [CALLS[layout]])
    prepared = prepare(chat_model, data, chat_template=TEMPLATES["qwen2_5"])
    expected = transformers.AutoTokenizer.from_pretrained(chat_model).apply_chat_template(
        ASKING, tools=TOOLS, chat_template=TEMPLATES["qwen2_5"].read_text()
    )
    assert unpad(prepared, "input_ids") == [(expected["input_ids"],)]
    call = f"<tool_call>\n{json.dumps(CALLED)}\n</tool_call>"
    assert decode_losses(prepared)[0][1] == f"{call}{END}Yes, take a coat.{END}"


def test_a_template_that_drops_tools_is_named(chat_model, tmp_path, capfd):
    prepare(chat_model, write_records(tmp_path / "rows.jsonl", [CALLS["transformers"]]))
    assert "warning: the chat template leaves out the tools of 1 chat" in capfd.readouterr().err


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_reasoning_trains_or_is_named(key, chat_model, tmp_path, capfd):
    record = {"messages": [PLAIN[1], PLAIN[2] | {key: "Small, brown."}]}
    data = write_records(tmp_path / "rows.jsonl", [record])
    for template in ("qwen3", "gptoss"):
        prepared = prepare(chat_model, data, chat_template=TEMPLATES[template])
        assert "Small, brown." in decode_losses(prepared)[0][1]
    assert "leaves out" not in capfd.readouterr().err
    prepare(chat_model, data)
    assert "leaves out the reasoning of 1 chat" in capfd.readouterr().err


def test_a_rejection_has_the_line_and_the_templates_reason(chat_model, tmp_path):
    data = write_records(tmp_path / "rows.jsonl", [{"messages": PLAIN[1:]}, {"messages": PLAIN}])
    with pytest.raises(memopt.MemoptError, match=r"jsonl, line 2: .*System role not supported"):
        prepare(chat_model, data, chat_template=TEMPLATES["gemma"])
