"""Measure the time per use of a Derived, and of torch.nn.utils.parametrize on the same function."""

import time
import timeit

import torch
from torch import nn
from torch.distributions import constraints
from torch.nn.utils import parametrize

import hierloss as hl


class Exp(nn.Module):
    def forward(self, raw):
        return raw.exp()


def create_module(weight):
    module = nn.Module()
    module.weight = weight
    return module


def main():
    torch.set_num_threads(1)
    inputs = torch.ones(8, 8)
    modules = {
        "parametrize": parametrize.register_parametrization(
            create_module(nn.Parameter(inputs.clone())), "weight", Exp()
        ),
        "Derived": create_module(hl.Derived(torch.exp, inputs)),
        "constrained": create_module(hl.constrained(inputs, constraints.positive)),
    }
    expressions = {
        "x * w": lambda module: inputs * module.weight,
        "w * x": lambda module: module.weight * inputs,
        "F.linear(x, w)": lambda module: nn.functional.linear(inputs, module.weight),
        "w.sum()": lambda module: module.weight.sum(),
        "x * w, no_grad": torch.no_grad()(lambda module: inputs * module.weight),
    }
    print(f"{'microseconds':16}" + "".join(f"{name:>13}" for name in modules) + "  Derived / parametrize")
    for label, expression in expressions.items():
        min_microseconds = dict.fromkeys(modules, float("inf"))
        # The measurements are interleaved, so that changes in machine load affect all modules equally.
        for _ in range(15):
            for name, module in modules.items():
                timer = timeit.Timer(
                    lambda expression=expression, module=module: expression(module), timer=time.process_time
                )
                min_microseconds[name] = min(min_microseconds[name], timer.timeit(2000) / 2000 * 1e6)
        ratio = min_microseconds["Derived"] / min_microseconds["parametrize"]
        print(
            f"{label:16}"
            + "".join(f"{value:13.2f}" for value in min_microseconds.values())
            + f"  {ratio:.2f}"
        )


if __name__ == "__main__":
    main()
