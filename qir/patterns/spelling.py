"""Layers as letters, and substructures as regular expressions over them."""

import time
from collections.abc import Callable

from qir.errors import PipelineError
from qir.ir import Graph, Node

MATCH_SECONDS = 0.5


def chains(graph: Graph) -> list[list[Node]]:
    """The longest runs of layers in which each feeds the next and nothing else.

    A chain ends where a value has a second reader or is an output, and starts where two meet.
    """
    found: list[list[Node]] = []
    open_at: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not (sources := node.variables):
            continue
        continues = len(sources) == 1 and graph.sole_reader(sources[0]) is node
        chain = open_at.pop(sources[0], None) if continues else None
        if chain is None:
            found.append(chain := [])
        chain.append(node)
        open_at[node] = chain
    return found


def letters(graph: Graph) -> str:
    """The letters of every chain, with a space between chains."""
    spelled = ("".join(node.letter for node in chain) for chain in chains(graph))
    return " ".join(word for word in spelled if word)


def matches(
    graph: Graph, pattern: str, accept: Callable[[list[Node]], bool] = lambda layers: True
) -> list[list[Node]]:
    """The runs of layers whose letters match `pattern`, leftmost first, never overlapping.

    Changes of layout have no letter; a match includes those between its first and last layers.
    Where `accept` turns a run down, the search goes on from its second layer.
    """
    search = _Search(pattern)
    found = []
    for chain in chains(graph):
        lettered = [i for i, node in enumerate(chain) if node.letter]
        word = "".join(chain[i].letter for i in lettered)
        position = 0
        while span := search.next_span(word, position):
            start, stop = span
            layers = chain[lettered[start] : lettered[stop - 1] + 1]
            # `accept` may have edited the graph since the word was spelled.
            intact = all(node in graph for node in layers)
            if intact and "".join(x.letter for x in layers) == word[start:stop] and accept(layers):
                found.append(layers)
                position = stop
            else:
                position = start + 1
    return found


class _Search:
    """A user's regular expression, which gets `MATCH_SECONDS` for all of its searches."""

    def __init__(self, pattern: str) -> None:
        import regex

        self._seconds_left = MATCH_SECONDS
        try:
            self._compiled = regex.compile(pattern)
        except (regex.error, RecursionError) as error:
            raise PipelineError(f"the layer pattern {pattern!r} is malformed: {error}") from None

    def next_span(self, word: str, position: int) -> tuple[int, int] | None:
        """The first match from `position` on that is not empty."""
        started = time.process_time()
        try:
            found = self._compiled.finditer(word, position, timeout=max(self._seconds_left, 1e-3))
            span = next((match.span() for match in found if match.end() > match.start()), None)
            self._seconds_left -= time.process_time() - started
            if self._seconds_left < 0:
                raise TimeoutError
        except TimeoutError:
            raise PipelineError(
                f"the layer pattern {self._compiled.pattern!r} takes over {MATCH_SECONDS} s to "
                "match; remove its nested repetitions"
            ) from None
        return span
