"""``check_model``: detection of the faults that are visible without running the model."""

from collections.abc import Iterator

from torch import Tensor, nn

from hierloss.diagnosis.attribute_usage import AttributeUsage
from hierloss.diagnosis.attributes import (
    Attribute,
    is_distribution,
    iter_attributes,
    iter_distribution_values,
    iter_nested_values,
)
from hierloss.diagnosis.finding import Finding, create_container_finding, create_stale_tensor_finding
from hierloss.diagnosis.node_kinds import get_grad_fn, is_view_node
from hierloss.engine.autograd_graph import collect_nodes, get_leaf_tensors, is_leaf_node
from hierloss.errors import InputError


def check_model(module: nn.Module) -> None:
    """Check ``module`` for stale derived tensors, and for trainable layers in plain containers.

    The check does not run ``module``. It accepts tensors that a forward pass or a hook assigns, and layers in
    plain containers that are frozen, in eval mode, or also registered.

    Raises:
        InputError: If there is a fault. The message is the text of the corresponding :class:`Finding`.
    """
    registered_ids = {id(parameter) for parameter in module.parameters()}
    findings = list(_find_stale_tensors(module, registered_ids))
    container_paths = [
        attribute.path
        for attribute in iter_attributes(module)
        if _has_unregistered_parameters(attribute, registered_ids)
    ]
    if container_paths:
        findings.append(create_container_finding(container_paths))
    if findings:
        raise InputError("\n".join(map(str, findings)))


def get_non_leaf_tensors(attribute: Attribute, *, include_objects: bool = False) -> list[Tensor]:
    """Return the tensors in ``attribute`` that have an autograd graph, except those in distributions."""
    items = iter_nested_values(attribute.path, attribute.value, include_objects=include_objects)
    return [item for _, item in items if isinstance(item, Tensor) and not item.is_leaf]


def _get_stale_distribution_tensors(attribute: Attribute) -> list[Tensor]:
    """Return the tensors that distributions in ``attribute`` computed, except views of parameters."""
    return [
        value
        for path, item in iter_nested_values(attribute.path, attribute.value)
        if is_distribution(item)
        for _, value in iter_distribution_values(path, item)
        if isinstance(value, Tensor) and not _is_leaf_or_view(value)
    ]


def _is_leaf_or_view(tensor: Tensor) -> bool:
    nodes = collect_nodes([get_grad_fn(tensor)])
    return all(is_view_node(node) or is_leaf_node(node) for node in nodes)


def _find_stale_tensors(module: nn.Module, registered_ids: set[int]) -> Iterator[Finding]:
    usage = None
    for attribute in iter_attributes(module):
        distribution_tensors = _get_stale_distribution_tensors(attribute)
        roots = map(get_grad_fn, get_non_leaf_tensors(attribute) + distribution_tensors)
        leaf_ids = {id(leaf) for leaf in get_leaf_tensors(*roots) if leaf.requires_grad}
        if not leaf_ids:
            continue
        usage = usage or AttributeUsage(module)
        affects_training = usage.is_read(attribute) or leaf_ids.isdisjoint(registered_ids)
        if affects_training and not usage.is_assigned(attribute):
            yield create_stale_tensor_finding(
                [attribute.path],
                is_registered=leaf_ids <= registered_ids,
                in_distribution=bool(distribution_tensors),
            )


def _has_unregistered_parameters(attribute: Attribute, registered_ids: set[int]) -> bool:
    for _, item in iter_nested_values(attribute.path, attribute.value):
        if isinstance(item, nn.Parameter):
            parameters = [item]
        elif isinstance(item, nn.Module) and item.training:
            is_parent_reference = any(module is attribute.owner for module in item.modules())
            parameters = [] if is_parent_reference else list(item.parameters())
        else:
            continue
        if any(parameter.requires_grad and id(parameter) not in registered_ids for parameter in parameters):
            return True
    return False
