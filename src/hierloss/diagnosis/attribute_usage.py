"""Static bytecode analysis of the attributes that a model's forward pass reads and assigns."""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from hierloss.diagnosis.attributes import Attribute, get_forward_hooks

_WILDCARD = "*"  # Matches every attribute name, for code that computes the names that it assigns.
_DYNAMIC_ASSIGNMENT_NAMES = {"setattr", "__setattr__", "register_buffer", "__dict__"}
_GRAPH_FREE_ACCESSORS = {"detach", "data", "shape", "size", "dtype", "device", "item"}
_MUTATING_METHODS = {"append", "extend", "insert", "update", "clear", "pop", "setdefault"}


class AttributeUsage:
    """The attribute names in the code that is reachable from ``forward`` methods and forward hooks.

    The analysis matches names, not objects. An ambiguous attribute counts as assigned, and is not reported.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._classes = {cls for module in modules for cls in type(module).__mro__} - {nn.Module, object}
        self._reads_by_module_id: dict[int, set[str]] = defaultdict(set)
        self._assignments_by_module_id: dict[int, set[str]] = defaultdict(set)
        self._hook_assignments: set[str] = set()  # A hook can assign to any module.
        usage_by_class = {
            cls: self._scan_functions(self._find_methods("forward", cls), cls)
            for cls in set(map(type, modules))
        }
        for module in modules:
            hooks = [*get_forward_hooks(module), vars(module).get("forward")]
            hook_reads, hook_assignments = self._scan_functions(hooks, type(module))
            reads, assignments = usage_by_class[type(module)]
            self._hook_assignments |= hook_assignments - {_WILDCARD}
            self._assignments_by_module_id[id(module)] |= (assignments | hook_assignments) & {_WILDCARD}
            for submodule in module.modules():  # A module's code can access its submodules' attributes.
                self._reads_by_module_id[id(submodule)] |= reads | hook_reads
                self._assignments_by_module_id[id(submodule)] |= assignments - {_WILDCARD}

    def is_read(self, attribute: Attribute) -> bool:
        """Return whether a forward pass can read ``attribute`` without detaching it."""
        return attribute.name in self._reads_by_module_id[id(attribute.owner)]

    def is_assigned(self, attribute: Attribute) -> bool:
        """Return whether a forward pass can replace ``attribute`` or mutate its items."""
        assignments = self._assignments_by_module_id[id(attribute.owner)] | self._hook_assignments
        return attribute.name in assignments or _WILDCARD in assignments

    def _find_methods(self, name: str, module_class: type) -> list[Any]:
        """Return the methods ``name`` of all module classes, or ``forward`` of ``module_class`` only."""
        classes = self._classes.intersection(module_class.__mro__) if name == "forward" else self._classes
        return [vars(cls)[name] for cls in classes if name in vars(cls) and name != "__init__"]

    def _scan_functions(self, functions: list[Any], module_class: type) -> tuple[set[str], set[str]]:
        """Return the attribute names that ``functions`` and their callees read, and those they assign."""
        reads: set[str] = set()
        assignments: set[str] = set()
        visited = set()
        while functions:
            function = _unwrap_function(functions.pop())
            if function is None or function in visited:
                continue
            visited.add(function)
            for code in _iter_code_objects(function.__code__):
                for name in code.co_names:
                    functions += self._find_methods(name, module_class)
                    callee = function.__globals__.get(name)
                    if inspect.isfunction(callee) and callee.__module__ == function.__module__:
                        functions.append(callee)
                _scan_instructions(code, reads, assignments)
        return reads, assignments


def _scan_instructions(code: CodeType, reads: set[str], assignments: set[str]) -> None:
    """Add the attribute names that ``code`` accesses to ``reads`` and ``assignments``."""
    if _DYNAMIC_ASSIGNMENT_NAMES.intersection(code.co_names):
        assignments.add(_WILDCARD)
    instructions = list(dis.get_instructions(code))
    for index, (instruction, next_instruction) in enumerate(pairwise(instructions)):
        if instruction.opname == "STORE_ATTR":
            assignments.add(instruction.argval)
        elif instruction.opname == "LOAD_ATTR":
            next_opnames = [successor.opname for successor in instructions[index + 1 : index + 4]]
            if next_instruction.argval in _MUTATING_METHODS or "STORE_SUBSCR" in next_opnames:
                assignments.add(instruction.argval)
            elif next_instruction.argval not in _GRAPH_FREE_ACCESSORS:
                reads.add(instruction.argval)


def _unwrap_function(function: Any) -> FunctionType | None:
    """Return the Python function inside a method, property, partial, decorator or callable object."""
    for attribute_name in ("fget", "func", "__func__"):
        function = getattr(function, attribute_name, function)
    if callable(function) and not inspect.isfunction(function):
        function = type(function).__call__
    function = inspect.unwrap(function)
    return function if inspect.isfunction(function) else None


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)
