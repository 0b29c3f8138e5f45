"""Layers as letters, and substructures as regular expressions over them."""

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


def matches(graph: Graph, pattern: str) -> list[list[Node]]:
    """The runs of layers whose letters match `pattern`, leftmost first, never overlapping.

    Changes of layout have no letter; a match includes those between its first and last layers.
    """
    import time

    import regex

    found = []
    left = MATCH_SECONDS
    try:
        compiled = regex.compile(pattern)
        for chain in chains(graph):
            lettered = [i for i, node in enumerate(chain) if node.letter]
            word = "".join(chain[i].letter for i in lettered)
            started = time.process_time()
            spans = [match.span() for match in compiled.finditer(word, timeout=max(left, 1e-3))]
            if (left := left - (time.process_time() - started)) < 0:
                raise TimeoutError
            found += [chain[lettered[a] : lettered[b - 1] + 1] for a, b in spans if b > a]
    except (regex.error, RecursionError) as error:
        raise PipelineError(f"the layer pattern {pattern!r} is malformed: {error}") from None
    except TimeoutError:
        raise PipelineError(
            f"the layer pattern {pattern!r} takes over {MATCH_SECONDS} s to match; "
            "remove its nested repetitions"
        ) from None
    return found
