"""``non-finite`` findings: the first inf or NaN that reaches a loss, a gradient or a parameter."""

from dataclasses import replace

from hierloss.diagnosis.backward_pass import BackwardPass
from hierloss.diagnosis.finding import Finding, format_names
from hierloss.diagnosis.provenance import NonFiniteOrigin
from hierloss.diagnosis.torch_calls import Operation
from hierloss.engine.autograd_graph import is_leaf_node

_DECOMPOSITION_FIX = (
    "the derivative of the vectors divides by the differences between {values}, and some of these are "
    "repeated or zero, as in a matrix of low rank or a multiple of the identity. Use {function} if only the "
    "values are needed. Otherwise add small noise to the matrix, or use an iteration such as Newton-Schulz."
)
_FIX_BY_OPERATION = {
    "ctc_loss": "a target is too long for its input, so no alignment exists: it needs a frame for each "
    "symbol, and a blank between repeated symbols. Give the model more output frames (less stride or "
    "pooling), check input_lengths, or drop such samples, as zero_infinity=True does.",
    "sqrt": "keep its input above zero with a small epsilon, or use hl.rmse_loss or "
    "torch.linalg.vector_norm.",
    "pow": "a fractional or negative power needs a base above zero: clamp it, or add a small epsilon.",
    "log": "use log_softmax, logsigmoid or a loss that takes logits, or clamp its input above zero.",
    "exp": "clamp its input, subtract the maximum first, or use softplus, softmax or logsumexp.",
    "mean": "do not take the mean of an empty selection: divide its sum by a count clamped to 1.",
    "std": "it needs at least two values; skip smaller groups, or pass correction=0.",
    **dict.fromkeys(
        ["svd", "linalg_svd", "svd_lowrank", "pca_lowrank"],
        _DECOMPOSITION_FIX.format(values="singular values", function="svdvals"),
    ),
    **dict.fromkeys(
        ["linalg_eigh", "linalg_eig"], _DECOMPOSITION_FIX.format(values="eigenvalues", function="eigvalsh")
    ),
    **dict.fromkeys(
        ["logdet", "linalg_slogdet", "slogdet"],
        "the matrix is singular or has a negative determinant: add a small multiple of the identity.",
    ),
    **dict.fromkeys(
        ["acos", "asin", "arccos", "arcsin", "atanh"],
        "clamp its input strictly inside the domain, for example to [-1 + 1e-6, 1 - 1e-6].",
    ),
    **dict.fromkeys(
        ["div", "rdiv", "reciprocal", "rsqrt"],
        "keep the divisor away from zero, with clamp_min or a small epsilon.",
    ),
    **dict.fromkeys(
        ["masked_fill", "full"],
        "keep at least one unmasked entry in each row, or mask with torch.finfo(dtype).min instead of -inf.",
    ),
}
_DEFAULT_FIX = (
    "keep its input in the range where it and its derivative are finite, and compute it in float32."
)
_DIVERGENCE_THRESHOLD = 1e15


def explain_forward_value(origin: NonFiniteOrigin, consequence: str = "The loss is not finite.") -> Finding:
    """Report the forward-pass value with ``origin``. ``consequence`` ends the problem text."""
    operation = origin.operation
    nan_clause = ""
    if origin.first_nan_operation not in (None, operation):
        nan_clause = f", which {origin.first_nan_operation} turns into NaN"
    if origin.input_name:
        return Finding(
            "non-finite",
            f"`{origin.input_name}` already contains NaN or inf when passed to {operation}{nan_clause}. "
            f"{consequence}",
            "drop or replace those entries before they are used (index both operands, or torch.nan_to_num). "
            "Masking the result is not sufficient, since 0 * NaN is NaN in the backward pass.",
            operation.site,
        )
    fix = _FIX_BY_OPERATION.get(operation.name, _DEFAULT_FIX)
    if origin.max_abs_input > _DIVERGENCE_THRESHOLD:
        fix = (
            f"its input had reached {origin.max_abs_input:.0e}, so training has diverged or the data is not "
            "scaled. Lower the learning rate, normalize the data, or clip the gradient."
        )
    value = "NaN" if origin.first_nan_operation == operation else "inf"
    problem = f"{operation} produces the first {value}{nan_clause}. {consequence}"
    return Finding("non-finite", problem, fix, operation.site)


def explain_gradient(backward_pass: BackwardPass, *, include_non_leaves: bool = False) -> Finding | None:
    """Report the origin of a non-finite gradient that reached a leaf in ``backward_pass``, if any.

    With ``include_non_leaves``, also report a gradient that reached only intermediate nodes.
    """
    registry = backward_pass.registry
    sources = backward_pass.non_finite_sources
    affected_nodes = [node for node in sources if include_non_leaves or is_leaf_node(node)]
    if not affected_nodes:
        return None
    source_node = sources[affected_nodes[0]]
    operation = backward_pass.get_operation(source_node)
    origin = registry.get_node_info(source_node).non_finite_origin
    if origin and origin.is_from_backward:
        return None
    names = format_names(registry.get_names(registry.get_reachable_mask(*affected_nodes))) or "the parameters"
    consequence = f"the gradient of {names} is NaN or inf, which makes the next update non-finite."
    if origin is None:
        problem = f"The derivative of {operation} ({source_node.name()}) is not finite, so {consequence}"
        return Finding(
            "non-finite", problem, _FIX_BY_OPERATION.get(operation.name, _DEFAULT_FIX), operation.site
        )
    finding = explain_forward_value(
        origin, f"The loss can be finite, but after the backward of `{operation.name}` {consequence}"
    )
    if origin.input_name:
        return finding
    masking_advice = "Selecting with torch.where or a mask afterwards is not sufficient: mask the input."
    return replace(finding, fix=f"{finding.fix} {masking_advice}")


def explain_clamp_bound(backward_pass: BackwardPass) -> Finding | None:
    """Report a non-finite gradient that a clamp discarded at the value of its bound, if there is one."""
    if backward_pass.clamp_bound_source is None or any(map(is_leaf_node, backward_pass.non_finite_sources)):
        return None
    operation = backward_pass.get_operation(backward_pass.clamp_bound_source)
    return Finding(
        "non-finite",
        f"The derivative of {operation} is not finite, because its input equals the bound of a clamp. This "
        "version of torch discards that gradient, but under torch 2.13 it makes the parameters NaN.",
        _FIX_BY_OPERATION.get(operation.name, _DEFAULT_FIX),
        operation.site,
    )


def explain_update(names: list[str], update: Operation | None) -> Finding:
    """Report that ``update`` made the parameters ``names`` non-finite, from finite gradients."""
    return Finding(
        "non-finite",
        f"{format_names(names)} became NaN or inf in {update or 'an update'}, although the backward pass "
        "gave a finite gradient.",
        "in float16 an optimizer's eps and squared gradients round to zero: keep the parameters in float32 "
        "and use autocast. Otherwise check the learning rate, and any code that modifies gradients or "
        "parameters.",
        update.site if update else None,
    )
