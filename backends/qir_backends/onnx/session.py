"""A graph running in onnxruntime."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from qir import Runner
from qir.ir import Array, Graph
from qir_backends.onnx.rules import Writer

# Samples go through in groups whose largest tensor has about this many elements, which keeps the
# session's memory small and within the cache, whatever the batch.
_GROUP_ELEMENTS = 1 << 18


class SessionRunner(Runner):
    def __init__(self, graph: Graph, threads: int) -> None:
        super().__init__(graph.copy())
        model = Writer(graph).write()
        self._tensors = dict(zip(graph.outputs, (x.name for x in model.graph.output), strict=True))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 3
        options.use_deterministic_compute = True
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        largest = max(node.type.size for node in graph.live_nodes if not node.is_constant)
        self._group = max(1, threads * _GROUP_ELEMENTS // largest)

    def __reduce__(self) -> tuple[Any, ...]:
        threads = self._session.get_session_options().intra_op_num_threads
        return type(self), (self.graph, threads), {"_state": self._state}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        batches = {name: np.ascontiguousarray(x, np.float32) for name, x in inputs.items()}
        samples = len(next(iter(batches.values())))
        outputs = {
            name: np.empty((samples, *node.shape), np.float32)
            for name, node in self.graph.outputs.items()
        }
        for start in range(0, samples, self._group):
            binding = self._session.io_binding()
            for name, batch in batches.items():
                binding.bind_cpu_input(name, batch[start : start + self._group])
            for name, batch in outputs.items():  # filled in place, with no copy
                part = batch[start : start + self._group]
                tensor = self._tensors[name]
                binding.bind_output(tensor, "cpu", 0, np.float32, part.shape, part.ctypes.data)
            self._session.run_with_iobinding(binding)
        return outputs
