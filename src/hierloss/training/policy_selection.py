"""Resolve `policy=auto`, and give frame labels separate steps under `recompute` and `snapshot`."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hierloss.core.level import Level, Span

AUTO_POLICY = "auto"
#: An integer span of at least this many frames covers any clip, and still steps before the span "clip".
FULL_CLIP_SPAN = 2**30


def select_policy(config: Mapping[str, Any], levels: Sequence[Level]) -> Any:
    """Return the config's policy. `auto` is `joint` if all spans are "clip" or `combine` needs it."""
    if config["policy"] != AUTO_POLICY:
        return config["policy"]
    spans = {level.span for level in levels}
    needs_shared_step = bool(config["combine"]) and len(spans) == len(levels)
    return "joint" if spans == {"clip"} or needs_shared_step else "recompute"


def separate_frame_steps(levels: Sequence[Level], adjustable_names: Collection[str]) -> None:
    """Change the span of each per-frame level in `adjustable_names` that shares a step with an aggregate.

    The level gets the longest span that steps before that aggregate, so that its steps keep as many labelled
    rows as possible.
    """
    aggregate_spans = {level.span for level in levels if not level.per_frame}
    for level in levels:
        if level.per_frame and level.name in adjustable_names and level.span in aggregate_spans:
            level.span = _get_next_shorter_span(level.span, {other.span for other in levels})


def _get_next_shorter_span(span: Span, used_spans: Collection[Span]) -> int:
    """Return the longest span that steps before `span` and nests with all `used_spans`."""
    integer_spans = [used for used in used_spans if isinstance(used, int)]
    if isinstance(span, str):
        base = math.lcm(*integer_spans)
        return base * math.ceil(FULL_CLIP_SPAN / base)
    base = math.lcm(*(used for used in integer_spans if used < span))
    ratio = max(span // base, 1)
    return span // next((factor for factor in range(2, ratio + 1) if ratio % factor == 0), 1)


def describe_steps(config: Mapping[str, Any], levels: Sequence[Level]) -> str:
    """Return a log message that describes the optimizer steps per batch and the effect of the policy."""
    policy = select_policy(config, levels)
    if policy == "joint":
        steps = f"one per batch, on {', '.join(map(_describe_level, levels))}"
    else:
        steps = ", ".join(f"{_describe_level(level)} {_describe_span(level.span)}" for level in levels)
    description = f"Policy: {policy if isinstance(policy, str) else 'custom'}. Steps: {steps}."

    supervised = [level for level in levels if level.target == "batch" and level.weight != 0]
    same_span = len({level.span for level in supervised}) == 1
    if len(supervised) == 1:
        exception = "" if supervised[0].span == "clip" else ", except that joint takes one step per batch"
        return (
            f"{description} Only level {supervised[0].name!r} trains on labels, "
            f"so the policy makes no difference{exception}."
        )
    if config["requested_policy"] == AUTO_POLICY and (same_span or policy == "joint"):
        reason = "these labels train best in a shared step" if same_span else "combine needs a shared step"
        return (
            f"{description} No policy is named, and {reason}. "
            "With policy=recompute or policy=snapshot, frame labels get separate steps."
        )
    if same_span and policy != "joint":
        return f"{description} All levels have the same span, so recompute and snapshot are equal."
    return description


def _describe_level(level: Level) -> str:
    return f"{level.name} (weight {level.weight:g})" if isinstance(level.weight, int | float) else level.name


def _describe_span(span: Span) -> str:
    if isinstance(span, str):
        return "per clip"
    if span >= FULL_CLIP_SPAN:
        return "once on the whole clip"
    return "per frame" if span == 1 else f"every {span} frames"
