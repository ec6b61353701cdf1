"""Detection of changes in the Python state that the model, readouts, aggregates and losses read.

Dynamo traces them on example inputs, with a backend that computes nothing. A later call only evaluates
Dynamo's guards, and reports which graph they select and which tensors that graph reads.
"""

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hierloss.compiled import torch_internals
from hierloss.compiled.example_inputs import ExampleBatch, ExampleInputs, compute_example_losses
from hierloss.core import rows
from hierloss.core.level import Level
from hierloss.engine.backend_interface import ModelRunner, ModelSignature, flatten_time_major

_MAX_STATE_COUNT = 8  # Plus one for each level, because the first label of a level creates a new state.
_DYNAMO_CONFIG = {
    "side_effect_replay_policy": "error",
    "skip_nnmodule_hook_guards": False,
    "recompile_limit": 16,
    "allow_rnn": True,
}


class ModelState(NamedTuple):
    key: Hashable  # Kernels are valid for as long as this key is unchanged.
    is_new: bool  # Whether `key` occurs for the first time.
    captured_tensors: list[Tensor]  # The tensors that are read, other than the trained parameters.


class StateGuard:
    """Identifies the Python state of one model, and caches the example inputs for that purpose."""

    def __init__(self) -> None:
        # Dynamo caches by code object, so each guard needs a copy of the function's code.
        function = FunctionType(_evaluate_examples.__code__.replace(), globals())
        self._traced_function = torch.compile(
            function, backend=self._register_graph, fullgraph=True, dynamic=False
        )
        self._patch_config = torch_internals.create_dynamo_config_patcher(**_DYNAMO_CONFIG)
        self._examples: dict[Hashable, ExampleInputs] = {}
        self._state_keys: set[Hashable] = set()
        # For each graph, the indices of the inputs that Dynamo converts from NumPy or Python values.
        self._converted_indices: list[list[int] | None] = []
        self._graph_index = -1
        self._graph_inputs: tuple[Any, ...] = ()

    def get_example(self, runner: ModelRunner, labels: Sequence[Any] = ()) -> ExampleInputs:
        """Return example inputs with the shapes and dtypes of the batch's frames and of `labels`."""
        frames = runner.batch.frames
        frame_keys = () if isinstance(frames, Tensor) else tuple(frames)
        signature = (frame_keys, *map(_get_row_signature, rows.get_tensors(frames)))
        example = self._examples.get(signature)
        if example is None or any(
            level_labels
            and targets is not None
            and _get_row_signature(level_labels.targets) != _get_row_signature(targets)
            for level_labels, targets in zip(labels, example.targets, strict=True)
        ):
            example = ExampleInputs(runner, len(labels))
            self._examples[signature] = example
        return example

    def get_model_state(
        self,
        runner: ModelRunner,
        levels: Sequence[Level],
        parameters: Sequence[Tensor],
        example: ExampleInputs,
    ) -> ModelState:
        """Return the current state of `runner` and `levels`. `parameters` are the trained parameters.

        Raises:
            NotImplementedError: If the number of distinct states exceeds the limit.
        """
        inputs = self._evaluate_guards(runner, levels, example)
        converted_indices = self._converted_indices[self._graph_index]
        if converted_indices is None:
            # A converted value is a new tensor in each call. Tracing makes it a constant of the kernel.
            second_inputs = self._evaluate_guards(runner, levels, example)
            converted_indices = [
                index for index, value in enumerate(second_inputs) if value is not inputs[index]
            ]
            self._converted_indices[self._graph_index] = converted_indices
        constants = [inputs[index] for index in converted_indices]
        excluded_ids = {*example.tensor_ids, *map(id, constants)}
        tensors = [value for value in inputs if id(value) not in excluded_ids and isinstance(value, Tensor)]
        # Dynamo's guards ignore tensor identity, so they do not detect a swap of equally shaped layers.
        index_by_id = {id(parameter): index for index, parameter in enumerate(parameters)}
        parameter_count = len(index_by_id)
        tensor_indices = [index_by_id.setdefault(id(tensor), len(index_by_id)) for tensor in tensors]
        key = (
            self._graph_index,
            tuple(tensor_indices),
            tuple([constant.numpy(force=True).tobytes() for constant in constants]),
            tuple(map(id, parameters)),
        )
        is_new = key not in self._state_keys
        self._state_keys.add(key)
        if len(self._state_keys) > _MAX_STATE_COUNT + len(levels):
            raise NotImplementedError(
                "Python state that the model reads changes repeatedly (store such a value in a buffer)"
            )
        captured_tensors = [
            tensor for tensor, index in zip(tensors, tensor_indices, strict=True) if index >= parameter_count
        ]
        return ModelState(key, is_new, captured_tensors)

    def _evaluate_guards(
        self, runner: ModelRunner, levels: Sequence[Level], example: ExampleInputs
    ) -> tuple[Any, ...]:
        """Set `_graph_index` to the graph that Dynamo selects or traces, and return the graph's inputs."""
        if runner.is_temporal:
            for module in runner.modules:
                if isinstance(module, nn.RNNBase):
                    torch_internals.update_flat_weights(module)
        self._graph_index = -1
        restore_config = self._patch_config()
        try:
            self._traced_function(runner.model, runner.signature, levels, example.batches)
        finally:
            restore_config()
        if self._graph_index < 0:
            raise NotImplementedError("torch.compile is disabled")
        return self._graph_inputs

    def _register_graph(self, module: torch.fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        """Act as the Dynamo backend: return a function that records its graph index and inputs."""
        if any(node.target in ("item", "tolist", "numpy") for node in module.graph.nodes):
            raise NotImplementedError("a tensor is converted with item(), tolist() or numpy()")
        graph_index = len(self._converted_indices)
        outputs = (None,) * len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self._converted_indices.append(None)

        def record_call(*inputs: Any) -> tuple[None, ...]:
            self._graph_index = graph_index
            self._graph_inputs = inputs
            return outputs

        return record_call


def _evaluate_examples(
    model: nn.Module, signature: ModelSignature, levels: Sequence[Level], batches: Sequence[ExampleBatch]
) -> list[object]:
    """Run `model` and the losses of `levels` on each of `batches`. Dynamo traces this function."""
    results: list[object] = []
    for batch in batches:
        state = None
        for _ in range(2 if signature.has_state else 1):  # The second call has an input state.
            frames = rows.map_tensors(
                lambda tensor: tensor.clone(memory_format=torch.contiguous_format), batch.frames
            )
            outputs = signature.call_model(
                model, frames, None if batch.mask is None else batch.mask.clone(), state
            )
            if signature.has_state:
                outputs, state = outputs
            results.append((outputs, state))
        output_rows = outputs if batch.mask is None else flatten_time_major(outputs)
        device = rows.get_tensors(batch.frames)[0].device
        results.append(compute_example_losses(levels, batch.terms, batch.targets, output_rows, device))
    return results


def _get_row_signature(tensor: Tensor) -> Hashable:
    return tensor.shape[1:], tensor.dtype
