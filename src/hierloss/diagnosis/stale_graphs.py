"""``stale-graph`` and ``stale-weights`` findings: a backward pass through outdated nodes or saved tensors."""

from bisect import bisect
from collections.abc import Iterator

from hierloss.diagnosis.attribute_usage import AttributeUsage
from hierloss.diagnosis.attributes import iter_attributes
from hierloss.diagnosis.backward_pass import BackwardPass, get_base_parameter
from hierloss.diagnosis.dataflow import DataflowTracker
from hierloss.diagnosis.finding import (
    DISTRIBUTION_FIX,
    Finding,
    create_stale_tensor_finding,
    format_names,
    format_site,
)
from hierloss.diagnosis.node_kinds import get_node_kind
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.torch_calls import Operation
from hierloss.diagnosis.torch_internals import get_base_tensor, get_sequence_number
from hierloss.engine.autograd_graph import Node, collect_nodes, get_children, is_leaf_node

_FREED_GRAPH_ERROR = "backward through the graph a second time"
_IN_PLACE_ERROR = "modified by an inplace operation"
_MAX_RETAINED_CALLS = 2


def explain_pass(
    backward_pass: BackwardPass, dataflow: DataflowTracker, last_update: Operation | None, error_message: str
) -> Finding | None:
    """Return the cause of the stale values in ``backward_pass``, or ``None`` if it had none.

    Args:
        backward_pass: The pass that completed or raised.
        dataflow: The record of in-place writes.
        last_update: The most recent optimizer step.
        error_message: The message that the pass raised, or an empty string.
    """
    if error_message:
        if _FREED_GRAPH_ERROR not in error_message and _IN_PLACE_ERROR not in error_message:
            return None
        stale_node = backward_pass.current_node
    else:
        stale_node = next(iter(backward_pass.modified_saved_tensors), backward_pass.outdated_node)
        if stale_node is None:
            return None
    call_start = backward_pass.registry.call_sequence_numbers[-1]
    reused_nodes = list(filter(backward_pass.is_reused, backward_pass.nodes))
    retained_nodes = [node for node in reused_nodes if get_sequence_number(node) < call_start]
    if retained_nodes and get_sequence_number(stale_node) < call_start:
        return _explain_retained_graph(
            backward_pass, _find_boundary(backward_pass, retained_nodes, call_start)
        )
    if not (error_message or backward_pass.modified_saved_tensors) and _is_cast(stale_node):
        return _explain_cached_cast(backward_pass, stale_node)
    if _FREED_GRAPH_ERROR in error_message:
        return _explain_shared_graph(backward_pass, reused_nodes, stale_node)
    if modified_tensors := backward_pass.get_modified_tensors(stale_node):
        tensor = modified_tensors[0]
        if write := dataflow.get_last_write(tensor):
            last_update = write.operation
        if get_base_parameter(tensor) is None:
            name = backward_pass.registry.tensor_names.get(get_base_tensor(tensor))
            return _explain_modified_tensor(backward_pass, stale_node, name, last_update)
    return _explain_modified_parameters(
        backward_pass, stale_node, last_update, has_raised=bool(error_message)
    )


def find_graph_leaks(registry: TensorRegistry) -> Iterator[Finding]:
    """Yield a finding if variables retain the graphs of completed steps, outside any backward pass."""
    operation_by_name = {}
    for name, root in registry.retained_graphs.items():
        call_numbers = {
            bisect(registry.call_sequence_numbers, get_sequence_number(node))
            for node in collect_nodes([root])
            if not is_leaf_node(node) and registry.get_node_info(node).has_run
        }
        if len(call_numbers - {0}) > _MAX_RETAINED_CALLS:
            operation_by_name[name] = registry.get_node_info(root).operation
    if operation_by_name:
        operation = next(iter(operation_by_name.values()))
        yield Finding(
            "stale-graph",
            f"The graph of every completed step stays attached to {format_names(operation_by_name)}, so "
            "memory use grows with every step.",
            "accumulate value.detach() or value.item().",
            operation.site if operation else None,
        )


def _is_cast(node: Node) -> bool:
    return get_node_kind(node) == "ToCopy"


def _find_boundary(backward_pass: BackwardPass, stale_nodes: list[Node], sequence_number: int) -> list[Node]:
    """Return the first nodes below ``sequence_number`` on the paths from the loss to ``stale_nodes``."""
    roots = backward_pass.roots
    new_nodes = collect_nodes(roots, lambda node: get_sequence_number(node) >= sequence_number)
    candidates = dict.fromkeys([*roots, *(child for node in new_nodes for child in get_children(node))])
    stale_node_set = set(stale_nodes)
    return [
        node
        for node in candidates
        if get_sequence_number(node) < sequence_number
        and not stale_node_set.isdisjoint(collect_nodes([node]))
    ]


def _find_variable_names(registry: TensorRegistry, roots: list[Node]) -> list[str]:
    """Return, for each of ``roots``, the name of the nearest variable that references its graph."""
    names = []
    for root in roots:
        for node in collect_nodes([root], lambda node: not is_leaf_node(node)):
            if name := registry.get_node_info(node).output_name:
                names.append(name)
                break
    return sorted(names)


def _describe_graph(backward_pass: BackwardPass, roots: list[Node]) -> str:
    registry = backward_pass.registry
    source_names = format_names(registry.get_names(registry.get_reachable_mask(*roots)))
    variable_names = format_names(_find_variable_names(registry, roots))
    subject = variable_names or f"the result of {backward_pass.get_operation(roots[0])}"
    return f"The graph of {subject}" + (f", computed from {source_names}," if source_names else "")


def _explain_retained_graph(backward_pass: BackwardPass, boundary_nodes: list[Node]) -> Finding:
    registry = backward_pass.registry
    names = _find_variable_names(registry, boundary_nodes)
    in_distribution = registry.is_in_distribution(names)
    attribute_paths = {name.partition("[")[0] for name in names}
    attributes = [
        attribute for attribute in iter_attributes(registry.model) if attribute.path in attribute_paths
    ]
    is_derived = attributes and all(name in registry.derived_attributes for name in names)
    if is_derived and not any(map(AttributeUsage(registry.model).is_assigned, attributes)):
        is_registered = not registry.get_reachable_mask(*boundary_nodes) & ~registry.registered_mask
        return create_stale_tensor_finding(
            names, is_registered=is_registered, in_distribution=in_distribution
        )
    if not names and any(map(_is_cast, boundary_nodes)):
        return _explain_cached_cast(backward_pass, boundary_nodes[0])
    tensor_fix = (
        "if it is data, a recurrent state or a running total, .detach() it or reset it between steps. If it "
        "must depend on the current parameters, recompute it in every step, or make it an hl.Derived."
    )
    return Finding(
        "stale-graph",
        f"{_describe_graph(backward_pass, boundary_nodes)} was created before this step, and the backward "
        "pass reaches it. It is freed or outdated; with retain_graph=True the gradient can be wrong, and a "
        "recurrent state uses more memory with every step.",
        DISTRIBUTION_FIX if in_distribution else tensor_fix,
        backward_pass.get_operation(boundary_nodes[0]).site or backward_pass.operation.site,
    )


def _explain_cached_cast(backward_pass: BackwardPass, node: Node) -> Finding:
    registry = backward_pass.registry
    operation = backward_pass.get_operation(node)
    return Finding(
        "stale-graph",
        f"{operation} uses a cast of {format_names(registry.get_names(registry.get_reachable_mask(node)))} "
        "from before the last update. torch.autocast caches casts until its outermost block ends, so the "
        "forward pass does not use the updated parameters.",
        "apply autocast to the forward pass only, or call torch.clear_autocast_cache() after each update.",
        operation.site,
    )


def _explain_shared_graph(backward_pass: BackwardPass, reused_nodes: list[Node], stale_node: Node) -> Finding:
    info = backward_pass.registry.get_node_info(stale_node)
    sequence_number = info.last_backward_sequence_number or backward_pass.sequence_number
    boundary_nodes = _find_boundary(backward_pass, reused_nodes, sequence_number) or [stale_node]
    if backward_pass.get_updated_dependencies(stale_node):
        fix = (
            "the parameters were updated between the passes, so retain_graph=True is not a fix. Recompute "
            "the value for the second loss (hl.Loop does so for a clip loss after frame steps), or .detach() "
            "it if that loss must treat it as a constant."
        )
    else:
        fix = (
            "add the losses and call backward once. If one loss must treat the value as a constant, "
            ".detach() it there. Otherwise pass retain_graph=True to the first backward call only."
        )
    problem = (
        f"{_describe_graph(backward_pass, boundary_nodes)} is used by two backward passes in one step, and "
        "the first pass freed it."
    )
    return Finding("stale-graph", problem, fix, backward_pass.operation.site)


def _explain_modified_tensor(
    backward_pass: BackwardPass, node: Node, name: str | None, write: Operation | None
) -> Finding:
    return Finding(
        "stale-weights",
        f"{backward_pass.get_operation(node)} saved {f'`{name}`' if name else 'a tensor'} for its gradient, "
        f"and {write or 'an operation'} overwrote it in place before the backward pass.",
        "make that operation out of place (x = x + y, inplace=False), apply it to a .clone(), "
        "or move it after the backward pass.",
        (write or backward_pass.operation).site,
    )


def _explain_modified_parameters(
    backward_pass: BackwardPass, stale_node: Node, update: Operation | None, *, has_raised: bool
) -> Finding:
    registry = backward_pass.registry
    names = [
        registry.get_name(parameter)
        for node in [stale_node, *backward_pass.nodes]
        for parameter in map(get_base_parameter, backward_pass.get_modified_tensors(node))
        if parameter is not None
    ]
    names = list(
        dict.fromkeys(names or registry.get_names(backward_pass.get_updated_dependencies(stale_node)))
    )
    subject = format_names(names[:1]) or "A saved tensor"
    if len(names) > 1:
        subject += f" (like {format_names(names[1:])})"
    consequence = (
        "Torch raises an error." if has_raised else "Torch raises no error, and the gradient is wrong."
    )
    site = backward_pass.operation.site
    return Finding(
        "stale-weights",
        f"{subject} was modified in place{f' by {update}' if update else ''} after "
        f"{backward_pass.get_operation(stale_node)} had used it, and the backward call{format_site(site)} "
        f"still differentiates that forward pass. {consequence}",
        "run every backward pass that needs these parameters before the update, or recompute the outputs "
        "after it. For frame steps followed by a clip loss, hl.Loop does so (policy='recompute' or "
        "'snapshot'). Detaching the outputs would suppress the error and remove the gradient.",
        site,
    )
