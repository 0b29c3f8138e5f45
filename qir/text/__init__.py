"""The text form of the IR. See docs/text-format.md."""

from qir.text.printer import format_files, format_graph, format_outline
from qir.text.reader import parse_graph, read_graph
