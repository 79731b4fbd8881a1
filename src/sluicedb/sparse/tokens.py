"""Split text of any script into the terms that BM25 counts."""

import functools
import threading
import unicodedata
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, Self

import regex

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError

VERSION = 1  # raised when the same text would give other tokens, since stored postings would no longer match queries

_ASCII = bytes(ord(chr(code).lower() if chr(code).isalnum() and code < 128 else " ") for code in range(256))

# Soft hyphens, joiners and the like, less the zero-width space, which parts words. Folding İ leaves a second dot.
_INVISIBLE = regex.compile(r"(?V1)[\p{Default_Ignorable_Code_Point}--\u200b]+|(?<=i)\u0307")

# Signs that normalise to letters or digits, which would join the word beside them: Java™ is not "javatm", nor 1½ "11".
_SIGN = regex.compile(r"(?V1)[№℠℡™\U0001f16a-\U0001f16c\p{dt=Fraction}[\p{dt=Circle}&&\p{No}]]")
_BETWEEN = "\u2063"  # parts the tokens of a stopword such as "don't". Folding leaves none in a word
_TATWEEL = "\u0640"  # only stretches an Arabic word

# Normalising a pile of marks takes quadratic time. Unicode's stream-safe format also stops at 30.
_MARK = r"[\p{M}\uff9e\uff9f\p{Default_Ignorable_Code_Point}]"
_PILE = regex.compile(rf"({_MARK}{{30}}){_MARK}+")

# Scripts that put no spaces between words. Korean has spaces, but joins particles to its words.
_SYLLABLES = r"\p{Han}\p{Hangul}\p{Yi}"
_UNSPACED = rf"[[\p{{L}}\p{{Nl}}]&&[{_SYLLABLES}\p{{scx=Hiragana}}\p{{scx=Katakana}}\p{{Line_Break=SA}}]]"
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_RUN = regex.compile(
    rf"(?V1)({_SPACED}[{_SPACED}\p{{M}}]*)|((?:{_UNSPACED}\p{{M}}*)+)|(\p{{Extended_Pictographic}}|\p{{RI}}{{2}})"
)
_CHARACTER = regex.compile(r"\P{M}\p{M}*")
_SYLLABLE = regex.compile(rf"[{_SYLLABLES}]|.\p{{M}}")


class Tokenizer:
    """Words in one case and one Unicode form. A script without spaces gives overlapping pairs of characters.

    `stemmer` names a Snowball stemmer, such as "english", and needs the `stem` extra. `stopwords` are left out.

    >>> Tokenizer()("Straße, CAFÉ & 東京")
    ['strasse', 'café', '東', '京', '東京']
    """

    def __init__(self, stemmer: str | None = None, stopwords: Iterable[str] = ()) -> None:
        if stemmer is not None and not isinstance(stemmer, str):
            raise InputTypeError(f"stemmer must be the name of a language, such as 'english', or None, not {stemmer!r}")
        is_many = isinstance(stopwords, tuple | dict) or sequences.is_sequence(stopwords)
        words = list(map(sequences.unbox, sequences.to_list(stopwords))) if is_many else [None]
        if not all(isinstance(word, str) for word in words):
            raise InputTypeError(
                f"stopwords must be a collection of words, such as ['a', 'the'], not {stopwords!r:.80}"
            )
        self._name = stemmer
        self._stop(_as_tokens(str(word)) for word in words)
        self._stemmer = None if stemmer is None else _Stemmer(stemmer)
        self._saved_release: str | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        if settings["version"] != VERSION:
            raise InputError(f"the text was split by tokenizer {settings['version']}, and this sluicedb has {VERSION}")
        tokenizer = cls(settings["stemmer"], settings["stopwords"])
        tokenizer._stop(settings["stopwords"])  # exactly as they were when the texts were split
        if settings["stemmer"] is not None and (saved := settings["release"]) != stemmer_release():
            tokenizer._saved_release = saved  # saving again does not change the stems
            warnings.warn(
                f"these texts were stemmed by PyStemmer {saved}, and {stemmer_release()} is installed. A word that the "
                f"two stem differently will not be found: build the index again, or install PyStemmer {saved}",
                RuntimeWarning,
                stacklevel=2,
            )
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """What `from_settings` needs, fit for JSON."""
        release = self._name and (self._saved_release or stemmer_release())
        return {"version": VERSION, "stemmer": self._name, "release": release, "stopwords": sorted(self._stopwords)}

    def __call__(self, text: str) -> list[str]:
        tokens = text.encode().translate(_ASCII).decode().split() if text.isascii() else _split(_folded(text))
        if self._phrases and not self._phrases.keys().isdisjoint(tokens):
            tokens = self._without_phrases(tokens)
        if self._stopwords:
            tokens = [token for token in tokens if token not in self._stopwords]
        return tokens if self._stemmer is None else self._stemmer.stem(tokens)

    def __repr__(self) -> str:
        return f"<Tokenizer: {self._name or 'no'} stemmer, {len(self._stopwords)} stopwords>"

    def _stop(self, words: Iterable[str]) -> None:
        self._stopwords = frozenset(words)
        self._phrases: dict[str, list[list[str]]] = {}  # those of several tokens, by their first
        for phrase in (word.split(_BETWEEN) for word in self._stopwords if _BETWEEN in word):
            self._phrases.setdefault(phrase[0], []).append(phrase)

    def _without_phrases(self, tokens: list[str]) -> list[str]:
        kept, resume = [], 0
        for at, token in enumerate(tokens):
            for phrase in self._phrases.get(token, ()):
                if tokens[at : at + len(phrase)] == phrase:
                    resume = max(resume, at + len(phrase))
            if at >= resume:
                kept.append(token)
        return kept


@functools.cache
def stemmer_release() -> str:
    """PyStemmer's releases differ: 2.2 stems "university" to "univers", and 3.1 to "universiti"."""
    from importlib.metadata import version  # `Stemmer.version()` does not follow the releases

    return version("PyStemmer")


class _Stemmer(threading.local):
    """Each thread gets its own, as PyStemmer requires."""

    def __init__(self, language: str) -> None:
        if find_spec("Stemmer") is None:
            raise ImportError("stemming needs PyStemmer, which is not installed; install sluicedb's 'stem' extra")
        import Stemmer

        if language not in Stemmer.algorithms():
            raise InputError(f"stemmer must be one of {', '.join(Stemmer.algorithms())}, not {language!r}")
        self.stem = Stemmer.Stemmer(language, 0).stemWords  # its cache is slower than stemming


def _folded(text: str) -> str:
    """Unicode's compatibility caseless form (definition D146 of the standard), composed."""
    if not unicodedata.is_normalized("NFKC", text := _PILE.sub(r"\1", text)):
        text = _SIGN.sub(r" \g<0> ", text)
    once = unicodedata.normalize("NFKD", unicodedata.normalize("NFD", text).casefold())
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", once.casefold())).replace(_TATWEEL, "")


def _as_tokens(word: str) -> str:
    """A stopword as the one token, or the run of tokens, that a text would give for it."""
    tokens = _split(folded := _folded(word))
    return folded if folded in tokens else _BETWEEN.join(tokens)


def _split(text: str) -> list[str]:
    tokens = []
    for word, unspaced, picture in _RUN.findall(text):
        if not unspaced:
            tokens.append(word or picture)
        elif len(characters := _CHARACTER.findall(unspaced)) == 1:
            tokens.append(unspaced)
        else:
            tokens += filter(_SYLLABLE.match, characters)  # these can be words on their own
            tokens += map(str.__add__, characters, characters[1:])
    return tokens
