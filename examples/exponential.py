"""Fit y = 1000x with a slope that is the exponential of a parameter."""

import torch
from torch import nn

import hierloss as hl


class Line(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))
        if fixed:
            self.slope = hl.Derived(torch.exp, torch.ones(1))
        else:
            self.slope = torch.exp(nn.Parameter(torch.ones(1)))  # computed once, and not registered

    def forward(self, inputs):
        return self.slope * inputs + self.bias


def build_training(fixed):
    model = Line(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, amsgrad=True)
    inputs = torch.linspace(-1, 1, 32)

    def run_step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), 1000 * inputs)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, run_step


if __name__ == "__main__":
    print(*hl.diagnose(*build_training(fixed=False)), sep="\n")
    model, _, run_step = build_training(fixed=True)
    for _ in range(1000):
        loss = run_step()
    print(f"Fixed: slope {model.slope.item():.2f}, loss {loss:.1e}")
