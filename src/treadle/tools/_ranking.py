"""Keyword search over tools: BM25F on the stemmed words of their names, descriptions and parameters."""

import heapq
import math
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import Stemmer  # type: ignore[import-not-found]

from treadle.tools._conform import Schema
from treadle.tools._tool import Tool
from treadle.wire._schemas import map_subschemas

_FIELD_WEIGHTS = (2.0, 1.0, 0.5)  # name, description, parameters
_SATURATION = 1.2  # BM25's k1 and b, at their usual values
_LENGTH_PENALTY = 0.75
_MIN_LIKENESS = 0.5
_NEAR_WEIGHT = 0.5
_MAX_RESPELT = 100
_MAX_QUERY_CHARS = 20_000

_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Japanese, Chinese and Korean
_WORD = re.compile(rf"[^\W\d_{_UNSPACED}]+|\d+")
_UNSPACED_RUN = re.compile(rf"[{_UNSPACED}]+")
_CASE_CHANGE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ACCENT = re.compile(r"[\u0300-\u036f]")
_STOP_WORDS = frozenset(
    """a about also am an and any are as at be been being but by can could d did do does e for from g had has
    have he hello her here hey hi him his how i if in into is it its just kindly let like ll m may me might my
    need of on or our please re s shall she should so some such t than thank thanks that the their them then
    there these they this those to us ve want was we were what which while who will with would you
    your""".split()  # noqa: SIM905
)


class Index:
    """Scores are worked out once, so a search only adds up those of its words."""

    def __init__(self, tools: Sequence[Tool[..., Any]]) -> None:
        self._tools = tools
        self._stemmer = Stemmer.Stemmer("english")
        self._stemming = threading.Lock()  # a stemmer keeps state
        documents = [
            [self._terms(text) for text in (tool.name, tool.description, " ".join(_texts(tool.parameters)))]
            for tool in tools
        ]
        mean_lengths = [sum(map(len, field)) / len(tools) for field in zip(*documents, strict=True)]
        frequencies: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for position, fields in enumerate(documents):
            for terms, weight, mean in zip(fields, _FIELD_WEIGHTS, mean_lengths, strict=True):
                for term, count in Counter(terms).items():
                    length = 1 - _LENGTH_PENALTY + _LENGTH_PENALTY * len(terms) / mean
                    frequencies[term][position] += weight * count / length
        self._postings: dict[str, list[tuple[int, float]]] = {}
        for term, found in frequencies.items():
            rarity = math.log(1 + (len(tools) - len(found) + 0.5) / (len(found) + 0.5))
            self._postings[term] = [(at, rarity * each / (each + _SATURATION)) for at, each in found.items()]
        self._terms_by_piece: dict[str, list[str]] = {}
        for term in self._postings:
            for piece in _pieces(term):
                self._terms_by_piece.setdefault(piece, []).append(term)

    def search(self, query: str, k: int) -> list[Tool[..., Any]]:
        """At most `k` tools that share a word with the query, or nearly, best first."""
        if len(query) > _MAX_QUERY_CHARS:  # the request in a long prompt is at one end
            query = f"{query[: _MAX_QUERY_CHARS // 2]} {query[-_MAX_QUERY_CHARS // 2 :]}"
        scores: dict[int, float] = defaultdict(float)
        counts = Counter(self._terms(query))
        weights = {term: count * (1 + _SATURATION) / (count + _SATURATION) for term, count in counts.items()}
        near = {other: weight for term in list(counts)[:_MAX_RESPELT] for other, weight in self._near(term)}
        for term, weight in (near | weights).items():
            for position, score in self._postings.get(term, ()):
                scores[position] += weight * score
        return [self._tools[position] for position in heapq.nlargest(k, scores, key=scores.__getitem__)]

    def _near(self, term: str) -> Iterator[tuple[str, float]]:
        """Indexed terms that are spelt much like this one, for typos, compounds and what stemming misses."""
        shared = Counter(chain.from_iterable(self._terms_by_piece.get(piece, ()) for piece in _pieces(term)))
        fewest = _MIN_LIKENESS * len(term) / 2  # most terms share a single piece, and are ruled out cheaply
        for other, count in shared.items():
            if count > fewest and (likeness := 2 * count / (len(term) + len(other))) >= _MIN_LIKENESS:
                yield other, _NEAR_WEIGHT * likeness

    def _terms(self, text: str) -> list[str]:
        pairs = []
        if not text.isascii():
            text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
            # Where no space marks off words, pairs of characters stand for them.
            pairs = [
                run[at : at + 2] for run in _UNSPACED_RUN.findall(text) for at in range(len(run) - 1 or 1)
            ]
        words = _WORD.findall(text)
        # Both whole and in parts, so that "GitHub" is found by "github" and "getWeather" by "weather".
        mixed = [word for word in words if not (word.islower() or word.istitle() or word.isupper())]
        words += [part for word in mixed for part in _CASE_CHANGE.split(word) if part != word]
        words = [word for word in map(str.casefold, words) if word not in _STOP_WORDS]
        with self._stemming:
            stems: list[str] = self._stemmer.stemWords(words)
        return stems + pairs


def _pieces(term: str) -> list[str]:
    """Its runs of three letters. Numbers and short words have too little to go by."""
    padded = f" {term} " if len(term) > 3 and term.isalpha() else ""
    return list(dict.fromkeys(padded[at : at + 3] for at in range(len(padded) - 2)))


def _texts(schema: Schema) -> Iterator[str]:
    """The names, descriptions and choices in a schema, at any depth."""
    schemas = [schema]

    def note(inner: Schema) -> Schema:
        schemas.append(inner)
        return inner

    for each in schemas:
        map_subschemas(each, note)
        yield from each.get("properties", ())
        yield from (
            text for text in (each.get("description"), *each.get("enum", ())) if isinstance(text, str)
        )
