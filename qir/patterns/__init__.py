"""Finding substructures of a graph, and rewriting them. See docs/rewriting.md."""

from qir.patterns.driver import Rule, rewrite, rule
from qir.patterns.spelling import chains, letters, matches
from qir.patterns.subgraphs import Layer, Match
