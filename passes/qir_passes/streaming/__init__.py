"""The `stream` pass."""

from dataclasses import dataclass, field

from qir import Context, Graph, Pass, Stage
from qir.errors import PipelineError, UnsupportedError
from qir_passes.streaming.frames import Streamer
from qir_passes.streaming.timeline import time_axis_of


@dataclass(frozen=True)
class Stream(Pass):
    """Turn a causal convolutional program over a window into one that takes a frame at a time.

    Each layer computes only its newest position, and keeps in a delay line what later calls need.
    Once a window's worth of frames has gone in, each call gives the integers that the program gave
    for that window. Of an output that is itself a sequence, it gives the last position.
    """

    name = "stream"
    needs = (Stage.INTEGER,)

    axis: int | None = field(
        default=None,
        metadata={
            "help": "the input's axis of time, not counting the batch; by default, the first "
            "that its first convolution slides along"
        },
    )

    def run(self, graph: Graph, context: Context) -> Graph:
        if len(graph.inputs) > 1:
            raise UnsupportedError("stream takes a program with one input, and no state")
        (window,) = graph.inputs
        axis = time_axis_of(graph) if self.axis is None else self.axis
        if not 0 <= axis < len(window.shape):
            raise PipelineError(f"stream: the input is {window.type}, and has no axis {axis}")
        streamed = Streamer(graph).run(axis)
        context.reporter.note(
            f"stream: time is axis {axis} of {window.name!r}; it now takes frames of "
            f"{list(streamed.inputs[0].shape)}, and the window is full after {window.shape[axis]}"
        )
        return streamed
