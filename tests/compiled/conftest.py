"""Fixtures that apply to all tests of `compile=True`.

Code generation takes seconds per kernel, so most tests interpret the traced graphs instead. Tests with
"inductor" in their name or parameter ID generate code, and `HIERLOSS_TEST_INDUCTOR=1` makes all tests do so.
"""

import os

import pytest

from hierloss.compiled import inductor, recurrent_layers, tracing


@pytest.fixture(autouse=True)
def compiled_graphs(request, monkeypatch):
    """Return a list that receives each graph passed to `generate_code`."""
    recurrent_layers._get_chunk_kernel.cache_clear()
    graphs = []
    generate_code = inductor.generate_code

    def compile_or_interpret(graph, *args):
        graphs.append(graph)
        if "inductor" in request.node.name or os.environ.get("HIERLOSS_TEST_INDUCTOR"):
            return generate_code(graph, *args)
        return lambda inputs: graph(*inputs)

    monkeypatch.setattr(inductor, "generate_code", compile_or_interpret)
    return graphs


@pytest.fixture(autouse=True)
def _assert_kernel_usage(request, monkeypatch):
    """Assert that a kernel runs or, in a test marked `falls_back`, that none does.

    Otherwise, a comparison with eager execution would also pass after a fallback.
    """
    call_count = 0
    compile_variant = tracing.compile_variant

    def compile_counting_variant(*args):
        variant = compile_variant(*args)

        def count_and_run(inputs):
            nonlocal call_count
            call_count += 1
            return variant.function(inputs)

        return variant._replace(function=count_and_run)

    monkeypatch.setattr(tracing, "compile_variant", compile_counting_variant)
    yield
    assert bool(call_count) != bool(request.node.get_closest_marker("falls_back"))
