"""Pass a coefficient that must stay positive to an unmodified child module."""

import torch
from torch import nn

import hierloss as hl


class Decay(nn.Module):
    """Computes exp(-rate * times), where `rate` is a number, a tensor or a Derived."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, times):
        return torch.exp(-self.rate * times)


class Model(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.raw = nn.Parameter(torch.tensor(0.5))
        if fixed:
            self.decay = Decay(hl.Derived(lambda raw: raw**2 + 1e-3, self.raw))
        else:
            self.decay = Decay(self.raw**2 + 1e-3)  # computed once: the child stores a stale value and graph

    def forward(self, times):
        return self.decay(times)


def build_training(fixed):
    model = Model(fixed)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    times = torch.linspace(0, 2, 32)

    def run_step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(times), torch.exp(-3 * times))
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, run_step


if __name__ == "__main__":
    print(*hl.diagnose(*build_training(fixed=False)), sep="\n")
    model, _, run_step = build_training(fixed=True)
    for _ in range(1000):
        loss = run_step()
    print(f"Fixed: rate {model.decay.rate:.4f} (true 3), loss {loss:.1e}")
