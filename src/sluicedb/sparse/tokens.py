"""Split text of any script into the terms that BM25 counts, and read texts in any form that a caller gives.

ASCII takes a fast path through one byte translation. Other text is folded to one case and Unicode form, and then split
by a regular expression into words, runs of a script without spaces, and emoji.
"""

import functools
import re
import threading
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import regex

from sluicedb.core import sequences
from sluicedb.core.errors import FormatError, InputError, InputTypeError
from sluicedb.core.extras import importing
from sluicedb.core.types import SupportsArrow

TextsLike: TypeAlias = str | Iterable[str | Sequence[str]] | SupportsArrow

# Stored postings match only queries that are split by the same rules, so any change of the rules is a new version.
VERSIONS = (1, 2)
LATEST = VERSIONS[-1]
ARROW_BATCH = 2**12  # texts of an Arrow column that are turned into Python's strings at a time

_ASCII = bytes(ord(chr(code).lower() if chr(code).isalnum() and code < 128 else " ") for code in range(256))

# Soft hyphens, joiners and the like, but not the zero-width space, which splits words. Also the dot of a folded İ.
_INVISIBLE = regex.compile(r"(?V1)[\p{Default_Ignorable_Code_Point}--\u200b]+|(?<=i)\u0307")

# Signs that normalise to letters or digits, which would join the word beside them: Java™ is not "javatm", nor 1½ "11".
_SIGN = regex.compile(r"(?V1)[№℠℡™\U0001f16a-\U0001f16c\p{dt=Fraction}[\p{dt=Circle}&&\p{No}]]")
_JOINER = "\u2063"  # joins the tokens of a stopword such as "don't". Folded text never holds it
_TATWEEL = "\u0640"  # only stretches an Arabic word

# Normalising a long run of marks takes quadratic time. Unicode's stream-safe format also stops at 30.
_MARK = r"[\p{M}\uff9e\uff9f\p{Default_Ignorable_Code_Point}]"
_MANY_MARKS = regex.compile(rf"({_MARK}{{30}}){_MARK}+")

# Scripts that put no spaces between words. Korean has spaces, but joins particles to its words.
_SYLLABLES = r"\p{Han}\p{Hangul}\p{Yi}"
_UNSPACED = rf"[[\p{{L}}\p{{Nl}}]&&[{_SYLLABLES}\p{{scx=Hiragana}}\p{{scx=Katakana}}\p{{Line_Break=SA}}]]"
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_LETTER = rf"[\p{{L}}--{_UNSPACED}]"
_WORD = rf"{_SPACED}[{_SPACED}\p{{M}}]*"
_OTHER_RUNS = rf"((?:{_UNSPACED}\p{{M}}*)+)|(\p{{Extended_Pictographic}}|\p{{RI}}{{2}})"
# Version 2 keeps the signs of C++, g++, C# and F#, but not those of "a++b", "issue#4" or "main.c#L4".
_SIGNED_WORD = rf"[a-z]#(?!{_LETTER}|#)|{_WORD}(?:(?<=[a-z])\+\+(?!{_LETTER}|\+))?"
_RUNS = {1: regex.compile(rf"(?V1)({_WORD})|{_OTHER_RUNS}"), 2: regex.compile(rf"(?V1)({_SIGNED_WORD})|{_OTHER_RUNS}")}
# ASCII that may have such a word. Each starts with its sign, to which `re` skips quickly, as Markdown needs.
_SHARP, _PLUSES = re.compile(r"#(?<=[A-Za-z]#)(?<![A-Za-z0-9].#)"), re.compile(r"\+\+(?<=[A-Za-z]..)")

# The marks that people often leave out: accents, vowel points, and in Cyrillic only stress and the dots of ё. In other
# scripts, and in й and ї, a mark makes another letter.
_ACCENTS = regex.compile(
    r"(?V1)(?<=[\p{Latin}\p{Greek}\p{Hebrew}\p{Arabic}\p{Syriac}])\p{Mn}+"
    r"|(?<=[\p{Cyrillic}--[\u0433\u043a]]\p{Mn}?)[\u0300\u0301]+|(?<=\u0435)\u0308"
)
# Letters that Unicode does not decompose, as they are typed without them. The last is the Arabic alef wasla.
_PLAIN_LETTERS = {
    "ø": "o",
    "ł": "l",
    "đ": "d",
    "ħ": "h",
    "ŧ": "t",
    "\u0131": "i",
    "æ": "ae",
    "œ": "oe",
    "\u0671": "\u0627",
}
_ODD_LETTER = regex.compile(f"[{''.join(_PLAIN_LETTERS)}]")
_CHARACTER = regex.compile(r"\P{M}\p{M}*")
_SYLLABLE = regex.compile(rf"[{_SYLLABLES}]|.\p{{M}}")


class Phrase(NamedTuple):
    """Words that must come in a row, as `Tokenizer.phrase` makes them."""

    terms: list[str]  # distinct tokens that every text with the phrase has
    spelling: str
    spell: Callable[[str], str]

    def is_in(self, text: str) -> bool:
        return self.spelling in self.spell(text)


class Tokenizer:
    """Splits a text into words, in one case and one Unicode form.

    A script without spaces gives overlapping pairs of characters.

    Parameters
    ----------
    stemmer : str, optional
        The name of a Snowball stemmer, such as "english". It needs the `stem` extra.
    stopwords : collection of str
        Words to leave out. One that splits into several tokens is left out only where they come in a row.
    version : {1, 2}
        The rules. Version 2, which new collections use, also folds accents and vowel points, and keeps the signs of
        words such as C++ and C#.

    Raises
    ------
    InputError
        If there is no such stemmer or version.
    MissingExtraError
        If a stemmer is named and PyStemmer is not installed.

    Examples
    --------
    >>> Tokenizer()("Straße, CAFÉ & 東京")
    ['strasse', 'café', '東', '京', '東京']
    >>> Tokenizer(version=2)("Café, C++ & C#")
    ['cafe', 'c++', 'c#']
    """

    def __init__(self, stemmer: str | None = None, stopwords: Iterable[str] = (), *, version: int = 1) -> None:
        if isinstance(version, bool) or version not in VERSIONS:
            raise InputError(f"the tokenizer's version must be 1 or 2, not {version!r:.60}")
        if stemmer is not None and not isinstance(stemmer, str):
            raise InputTypeError(f"stemmer must be the name of a language, such as 'english', or None, not {stemmer!r}")
        is_many = isinstance(stopwords, tuple | dict) or sequences.is_sequence(stopwords)
        words = list(map(sequences.unbox, sequences.to_list(stopwords))) if is_many else [None]
        if not all(isinstance(word, str) for word in words):
            wanted = "a collection of words, such as ['a', 'the']"
            raise InputTypeError(f"stopwords must be {wanted}, not {stopwords!r:.80}")
        self._language, self._version = stemmer, int(version)
        self._set_stopwords(_stopword_key(str(word), self._version) for word in words)
        self._stemmer = None if stemmer is None else _Stemmer(stemmer)
        self._saved_release: str | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Make the tokenizer with which a saved index was built. It warns if PyStemmer's release has changed since.

        Parameters
        ----------
        settings : dict
            What `Tokenizer.settings` returned.

        Returns
        -------
        Tokenizer

        Raises
        ------
        FormatError
            If the settings are those of a later version of the tokenizer.
        """
        if settings["version"] not in VERSIONS:
            raise FormatError(f"the text was split by tokenizer {settings['version']}, and this sluicedb has {LATEST}")
        tokenizer = cls(settings["stemmer"], settings["stopwords"], version=settings["version"])
        tokenizer._set_stopwords(settings["stopwords"])  # exactly as they were when the texts were split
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
        """Describe this tokenizer for `from_settings`.

        Returns
        -------
        dict
            Values that JSON can hold.
        """
        language, release = self._language, self._language and (self._saved_release or stemmer_release())
        return {"version": self._version, "stemmer": language, "release": release, "stopwords": sorted(self._stopwords)}

    def __call__(self, text: str) -> list[str]:
        """Split a text into tokens.

        Parameters
        ----------
        text : str

        Returns
        -------
        list of str
            The tokens in order, with repeats and without stopwords.

        Raises
        ------
        InputTypeError
            If `text` is not a string.
        """
        if not isinstance(text, str):
            raise InputTypeError(f"text must be a string, not {text!r:.40}")
        tokens = self._plain_words(text) or _split(_fold(text, self._version), self._version)
        if self._phrases and not self._phrases.keys().isdisjoint(tokens):
            tokens = self._without_phrases(tokens)
        if self._stopwords:
            tokens = [token for token in tokens if token not in self._stopwords]
        return tokens if self._stemmer is None else self._stemmer.stem(tokens)

    def phrase(self, text: str) -> Phrase:
        """Prepare to look for words that come in a row. Stopwords count as words.

        Parameters
        ----------
        text : str

        Returns
        -------
        Phrase
            Its method `is_in(text)` tests a text.
        """
        runs = _RUNS[self._version].findall(_fold(text, self._version))
        lone = {run for _, run, _ in runs if len(_CHARACTER.findall(run)) == 1}  # no token, inside a longer run
        return Phrase(sorted(set(self(text)) - lone), self._spell(text), self._spell)

    def __repr__(self) -> str:
        return f"<Tokenizer: {self._language or 'no'} stemmer, {len(self._stopwords)} stopwords>"

    def _plain_words(self, text: str) -> list[str] | None:
        """Split ASCII by one byte translation. Returns None for text that needs all the rules."""
        if not text.isascii() or (self._version > 1 and (_SHARP.search(text) or _PLUSES.search(text))):
            return None
        return text.encode().translate(_ASCII).decode().split()

    def _spell(self, text: str) -> str:
        """Write a text so that its phrases are its substrings.

        Each word is in brackets, with spaces between. So is each character of a script without spaces, with none.
        """
        stem = list if self._stemmer is None else self._stemmer.stem
        if not (units := stem(self._plain_words(text) or [])):
            for word, unspaced, emoji in _RUNS[self._version].findall(_fold(text, self._version)):
                units += ["][".join(_CHARACTER.findall(unspaced))] if unspaced else stem([word or emoji])
        return f"[{'] ['.join(units)}]"

    def _set_stopwords(self, words: Iterable[str]) -> None:
        self._stopwords = frozenset(words)
        self._phrases: dict[str, list[list[str]]] = {}  # the stopwords that have several tokens, by their first token
        for phrase in (word.split(_JOINER) for word in self._stopwords if _JOINER in word):
            self._phrases.setdefault(phrase[0], []).append(phrase)

    def _without_phrases(self, tokens: list[str]) -> list[str]:
        """Leave out each run of tokens that makes up a stopword."""
        kept, resume = [], 0
        for at, token in enumerate(tokens):
            for phrase in self._phrases.get(token, ()):
                if tokens[at : at + len(phrase)] == phrase:
                    resume = max(resume, at + len(phrase))
            if at >= resume:
                kept.append(token)
        return kept


def token_lists(value: TextsLike, tokenizer: Tokenizer, name: str, optional: bool = False) -> Iterator[Any]:
    """Yield the tokens of one string, or of each text of an iterable. Errors call the argument `name`.

    A text is a string, or a list of tokens that is used as it is. If `optional` it may be None, which yields None.
    """
    for row, text in enumerate(_texts_in(value, name)):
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


def _texts_in(value: Any, name: str) -> Any:
    """An iterable of the texts in a string, a sequence, an iterator or a column."""
    if isinstance(value, str | list):
        return [value] if isinstance(value, str) else value
    if not sequences.is_ordered(value):
        raise InputTypeError(
            f"{name} must be a string, or a sequence of strings or of lists of tokens, not {type(value).__name__}"
        )
    texts = sequences.to_native(value)
    if sequences.is_arrow(texts):
        return (text for at in range(0, len(texts), ARROW_BATCH) for text in texts[at : at + ARROW_BATCH].to_pylist())
    return texts


@functools.cache
def stemmer_release() -> str:
    """The installed version of PyStemmer. It matters: 2.2 stems "university" to "univers", and 3.1 to "universiti"."""
    from importlib.metadata import version  # `Stemmer.version()` does not follow the releases

    return version("PyStemmer")


class _Stemmer(threading.local):
    """A Snowball stemmer for each thread, as PyStemmer requires."""

    def __init__(self, language: str) -> None:
        with importing("stem"):
            import Stemmer
        if language not in Stemmer.algorithms():
            raise InputError(f"stemmer must be one of {', '.join(Stemmer.algorithms())}, not {language!r}")
        self.stem = Stemmer.Stemmer(language, 0).stemWords  # its cache is slower than stemming


def _fold(text: str, version: int) -> str:
    """Convert text to Unicode's compatibility caseless form (definition D146 of the standard), and compose it.

    Version 2 drops accents before any stemming, so that a word gives the same term with them and without.
    """
    if text.isascii():
        return text.lower()
    if not unicodedata.is_normalized("NFKC", text := _MANY_MARKS.sub(r"\1", text)):
        text = _SIGN.sub(r" \g<0> ", text)
    once = unicodedata.normalize("NFKD", unicodedata.normalize("NFD", text).casefold())
    folded = _INVISIBLE.sub("", once.casefold())
    if version > 1:
        plain = _ODD_LETTER.sub(lambda letter: _PLAIN_LETTERS[letter[0]], folded.replace(_TATWEEL, ""))
        folded = _ACCENTS.sub("", plain)
    return unicodedata.normalize("NFKC", folded).replace(_TATWEEL, "")


def _stopword_key(word: str, version: int) -> str:
    """The token that a text would give for a stopword or, if it would give several, those joined by `_JOINER`."""
    tokens = _split(folded := _fold(word, version), version)
    return folded if folded in tokens else _JOINER.join(tokens)


def _split(text: str, version: int) -> list[str]:
    """Split folded text into words, emoji and, for scripts without spaces, pairs of characters."""
    tokens = []
    for word, unspaced, emoji in _RUNS[version].findall(text):
        if not unspaced:
            tokens.append(word or emoji)
        elif len(characters := _CHARACTER.findall(unspaced)) == 1:
            tokens.append(unspaced)
        else:
            tokens += filter(_SYLLABLE.match, characters)  # these can be words on their own
            tokens += map(str.__add__, characters, characters[1:])
    return tokens
