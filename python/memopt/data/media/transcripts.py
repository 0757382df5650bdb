"""Turns transcripts into the labels of a speech model."""

from typing import Any

from memopt.errors import MemoptError, attempt
from memopt.log import say


def set_language(name: str, tokenizer: Any, language: str | None) -> dict[str, Any]:
    """Gives the settings with which generation starts as the labels do."""
    if not hasattr(tokenizer, "set_prefix_tokens"):
        if language:
            raise MemoptError(f"the tokenizer of '{name}' takes no --language")
        return {}
    if language := language or tokenizer.language:
        with attempt(f"set the language of '{name}'"):
            tokenizer.set_prefix_tokens(
                language=language.lower(), task=tokenizer.task or "transcribe"
            )
        return {"language": tokenizer.language, "task": tokenizer.task}
    say("note: the labels name no language; for a model of several, give --language")
    return {"forced_decoder_ids": [*enumerate(tokenizer.prefix_tokens)][1:]}


def encode(text: str, tokenizer: Any, config: Any) -> list[int]:
    """The model puts its start token in front by itself."""
    tokens: list[int] = tokenizer(text, split_special_tokens=True)["input_ids"]
    tokens = tokens[tokens[:1] == [config.decoder_start_token_id] :]
    end = tokenizer.eos_token_id
    end = config.eos_token_id if end is None else end
    return tokens if tokens[-1:] == [end] else [*tokens, end]
