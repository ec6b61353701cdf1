"""Learn one projection A that all heads share, followed by a matrix B per head, computed as x(AB)."""

import torch
from torch import nn

import hierloss as hl

HEAD_COUNT = 4


class MultiHeadProjection(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.head_weights = nn.Parameter(torch.randn(HEAD_COUNT, 2, 3))
        if fixed:
            self.projection = hl.Derived(
                lambda matrix: matrix.unsqueeze(0).repeat(HEAD_COUNT, 1, 1), torch.randn(6, 2)
            )
        else:  # The result of repeat() is not a Parameter.
            self.projection = nn.Parameter(torch.randn(6, 2)).unsqueeze(0).repeat(HEAD_COUNT, 1, 1)

    def forward(self, inputs):
        return inputs @ (self.projection @ self.head_weights)


def build_training(fixed):
    torch.manual_seed(0)
    inputs = torch.randn(64, 6)
    targets = inputs @ torch.randn(6, 2) @ torch.randn(HEAD_COUNT, 2, 3)
    model = MultiHeadProjection(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03, amsgrad=True)

    def run_step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, run_step


if __name__ == "__main__":
    print(*hl.diagnose(*build_training(fixed=False)), sep="\n")
    model, _, run_step = build_training(fixed=True)
    for _ in range(1000):
        loss = run_step()
    entry_count = model.projection.sources[0].numel()
    print(f"Fixed: loss {loss:.1e}, with {entry_count} entries in A for {HEAD_COUNT} heads")
