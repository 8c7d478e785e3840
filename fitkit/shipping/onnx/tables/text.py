"""Bringing text to a plain spelling inside the graph: in lower case, with one space after each word.

ONNX has no operator that strips or replaces text. So the text is split into a fixed number of pieces, which are joined
again. `plain_text` gives the same result in Python, for the keys of a lookup.
"""

import functools
import re
import string

import numpy as np

from fitkit.shipping.onnx.graph import Graph

# The first operator set with StringSplit, StringConcat and RegexFullMatch.
_OPSET = 20
# onnxruntime takes only the space itself for white space.
_OTHER_SPACES = "\t\n\r\N{NO-BREAK SPACE}"
_PIECES_BETWEEN_OTHER_SPACES = 4
_MOST_WORDS = 30
_WORD = re.compile(f"[^ {_OTHER_SPACES}]+")
_ASCII_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_EMPTY = np.array("", object)
_SPACE = np.array(" ", object)


def plain_text(text: str) -> str:
    """Return what `add_plain_text` makes of a text."""
    return "".join(f"{word} " for word in _WORD.findall(text.translate(_ASCII_LOWER_CASE)))


def add_plain_text(graph: Graph, texts: str, most_words: int) -> str:
    """Return the plain spelling of each text in a column of shape (rows, 1).

    Args:
        graph: The graph to add to.
        texts: The name of the column.
        most_words: The number of words up to which the spaces between them must be made single. The limit is 30.
    """
    graph.use_domain("", _OPSET)
    texts = _with_first_row(graph, graph.node("Squeeze", texts, np.array([1])), "x")
    # Any other locale may be missing where the file is served, and the session could then not be opened.
    texts = _without_first_row(graph, graph.node("StringNormalizer", texts, case_change_action="LOWER", locale="C"))
    for space in _OTHER_SPACES:
        pieces = graph.node("StringConcat", _split(graph, texts, space, _PIECES_BETWEEN_OTHER_SPACES), _SPACE)
        texts = graph.node("Squeeze", _joined(graph, pieces, _PIECES_BETWEEN_OTHER_SPACES), np.array([1]))

    count = min(most_words, _MOST_WORDS) + 1  # The last piece holds whatever is left over.
    words = _split(graph, texts, None, count)
    spaced = graph.node("Where", graph.node("Equal", words, _EMPTY), words, graph.node("StringConcat", words, _SPACE))
    return _joined(graph, spaced, count)


def add_whole_numbers(graph: Graph, plain: str, otherwise: int) -> str:
    """Return as int64 each plain text that is a whole number, such as "007" or "7.0", and `otherwise` for the rest."""
    is_whole = graph.node("RegexFullMatch", plain, pattern=r"-?0*[0-9]{1,18}(\.0*)? ")
    numbers = graph.node("Where", is_whole, plain, np.array(str(otherwise), object))
    flat = graph.node("Squeeze", numbers, np.array([1]))
    before_the_point = graph.node("Gather", _split(graph, flat, ".", 2), np.array([0]), axis=1)
    return graph.cast(before_the_point, np.int64)


def _joined(graph: Graph, pieces: str, count: int) -> str:
    """Return one text for each row of `count` pieces."""
    columns = graph.node_with_results("Split", count, pieces, axis=1, num_outputs=count)
    return functools.reduce(lambda left, right: graph.node("StringConcat", left, right), columns)


def _split(graph: Graph, texts: str, delimiter: str | None, count: int) -> str:
    """Return the pieces of each text as (rows, count), filled up with empty ones. No delimiter gives the words."""
    # The result is as wide as the text with the most pieces, so one that has them all goes along.
    padded = _with_first_row(graph, texts, (delimiter or " ").join("x" * count))
    pieces, _ = graph.node_with_results("StringSplit", 2, padded, delimiter=delimiter, maxsplit=count - 1)
    return _without_first_row(graph, pieces)


def _with_first_row(graph: Graph, texts: str, text: str) -> str:
    return graph.node("Concat", np.array([text], object), texts, axis=0)


def _without_first_row(graph: Graph, texts: str) -> str:
    return graph.node("Slice", texts, np.array([1]), np.array([np.iinfo(np.int64).max]))
