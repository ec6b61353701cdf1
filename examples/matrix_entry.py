"""Learn p in [[p, 0], [0, 2]] @ [5, 6] = [50, 12], with a finite gradient at the solution p = 10."""

import torch
from torch import nn

import hierloss as hl


class FaultyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry = nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        return torch.tensor([[self.entry, 0], [0, 2]], requires_grad=True) @ inputs  # copies the value only


class FixedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = hl.partly_learnable([[1, 0], [0, 2]], [[True, False], [False, False]])

    def forward(self, inputs):
        return self.matrix @ inputs


def build_training(fixed):
    model = FixedModel() if fixed else FaultyModel()
    optimizer = torch.optim.Rprop(model.parameters(), lr=0.1)  # reduces its step size until the fit is exact
    inputs = torch.tensor([5.0, 6.0])
    targets = torch.tensor([50.0, 12.0])

    def run_step():
        optimizer.zero_grad()
        # mse_loss(...).sqrt() would give a NaN gradient at p = 10.
        loss = hl.rmse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, run_step


if __name__ == "__main__":
    print(*hl.diagnose(*build_training(fixed=False)), sep="\n")
    model, _, run_step = build_training(fixed=True)
    for _ in range(1000):
        loss = run_step()
    print(f"Fixed: matrix {model.matrix.tolist()}, loss {loss:.1e}")
