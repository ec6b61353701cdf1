"""The ``Finding`` record, and the message text that several checks share."""

import linecache
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

FindingKind = Literal[
    "stale-graph",
    "stale-weights",
    "unregistered",
    "not-optimized",
    "no-gradient",
    "non-finite",
    "stale-gradient",
]

DISTRIBUTION_FIX = (
    "a torch.distributions object keeps the tensors that it was constructed with. Store its parameters as "
    "attributes of the module, and construct the distribution on every use, in forward() or in a @property. "
    "If it must stay constant, construct it from detached tensors."
)
_DERIVED_TENSOR_FIX = (
    "compute it inside forward(), or assign hl.Derived(fn, *sources), which is evaluated on every use. "
    "To leave the source code unchanged, build the model with hl.repair(lambda: Model(...)). "
    "If it must stay constant, .detach() it."
)
_CONTAINER_FIX = (
    "use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.ParameterDict. "
    "If the parameters must stay constant, call requires_grad_(False) on them."
)
_MAX_LISTED_NAMES = 10


class SourceLocation(NamedTuple):
    """A file path and line number in user code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One cause of a training fault. ``str(finding)`` formats all four attributes.

    Attributes:
        kind: The category of the fault.
        problem: The faulty attribute, parameter or operation, and the effect on training.
        fix: The code change that removes the fault.
        site: The file and line in user code, or ``None`` if unknown.
    """

    kind: FindingKind
    problem: str
    fix: str
    site: SourceLocation | None = None

    def __str__(self) -> str:
        lines = [f"[{self.kind}] {self.problem}"]
        if self.site:
            code = linecache.getline(*self.site).strip()
            lines.append(f"  At {self.site.file}:{self.site.line}" + (f": {code}" if code else ""))
        return "\n".join([*lines, f"  Fix: {self.fix}"])


def format_site(site: SourceLocation | None) -> str:
    """Return ``" at file:line"``, or an empty string if ``site`` is ``None``."""
    return f" at {site}" if site else ""


def format_names(names: Iterable[str]) -> str:
    """Quote and join ``names``. A long list is collapsed to module prefixes, and then truncated."""
    unique_names = list(dict.fromkeys(names))
    depth = max((name.count(".") for name in unique_names), default=0)
    listed_names = unique_names
    while len(listed_names) > _MAX_LISTED_NAMES and depth > 0:
        listed_names = list(dict.fromkeys(_truncate_name(name, depth) for name in unique_names))
        depth -= 1
    quoted_names = [f"`{name}`" for name in listed_names[:_MAX_LISTED_NAMES]]
    if len(listed_names) > _MAX_LISTED_NAMES:
        quoted_names.append(f"{len(listed_names) - _MAX_LISTED_NAMES} more")
    return " and ".join(filter(None, [", ".join(quoted_names[:-1]), *quoted_names[-1:]]))


def _truncate_name(name: str, depth: int) -> str:
    parts = name.split(".")
    return name if len(parts) <= depth else ".".join([*parts[:depth], "*"])


def create_stale_tensor_finding(
    names: Iterable[str], *, is_registered: bool, in_distribution: bool, kind: FindingKind = "stale-graph"
) -> Finding:
    """Report tensors that were computed from a parameter once, typically in ``__init__``.

    Args:
        names: The qualified names of the tensors.
        is_registered: Whether the source parameters are in ``model.parameters()``.
        in_distribution: Whether a ``torch.distributions`` object stores the tensors.
        kind: The kind of the returned finding.
    """
    problem = (
        f"The value of {format_names(names)} was computed from a parameter once, and every step reuses that "
        "value and its graph. It does not change when the parameter is updated, and a second backward pass "
        "through it can fail; retain_graph=True only suppresses the error."
    )
    if not is_registered:
        problem += " The parameter is also missing from model.parameters(), so no optimizer updates it."
    return Finding(kind, problem, DISTRIBUTION_FIX if in_distribution else _DERIVED_TENSOR_FIX)


def create_container_finding(names: Iterable[str], *, in_distribution: bool = False) -> Finding:
    """Report trainable parameters in the attributes ``names``, which ``nn.Module`` does not register."""
    return Finding(
        "unregistered",
        f"Trainable parameters are stored in a plain Python container or object, {format_names(names)}. They "
        "are missing from model.parameters() and state_dict(), so they are never trained, moved or saved.",
        DISTRIBUTION_FIX if in_distribution else _CONTAINER_FIX,
    )
