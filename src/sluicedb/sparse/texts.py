"""Take texts in, or the caller's own tokens."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from sluicedb.core import sequences
from sluicedb.core.errors import InputTypeError
from sluicedb.sparse.tokens import Tokenizer

ARROW_ROWS = 2**12  # turned into Python's strings at a time


def token_lists(value: Any, tokenizer: Tokenizer, name: str, optional: bool = False) -> Iterator[Any]:
    """The tokens of one string, or of each item of an iterable: a string, a list of tokens or, if `optional`, None."""
    for row, text in enumerate(_items(value, name)):
        if not isinstance(text, str | list | tuple | None):
            text = sequences.to_list(text) if sequences.is_ordered(text) else sequences.unbox(text)
        if isinstance(text, str):
            yield tokenizer(text)
        elif text is None and optional:
            yield None
        elif isinstance(text, list | tuple):
            try:
                "".join(text)  # the quickest way to check every type
            except TypeError:
                token = next(token for token in text if not isinstance(token, str))
                raise InputTypeError(f"{name}[{row}] holds {token!r:.40}, but tokens must be strings") from None
            yield text
        else:
            raise InputTypeError(f"{name}[{row}] must be a string or a list of tokens, not {text!r:.40}")


def _items(value: Any, name: str) -> Iterable[Any]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return value
    if not sequences.is_ordered(value):
        raise InputTypeError(
            f"{name} must be a string, or a sequence of strings or of lists of tokens, not {type(value).__name__}"
        )
    texts = sequences.to_native(value)
    if sequences.is_arrow(texts):
        return (text for at in range(0, len(texts), ARROW_ROWS) for text in texts[at : at + ARROW_ROWS].to_pylist())
    return cast(Iterable[Any], texts)
