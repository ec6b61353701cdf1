"""Take a step on each frame's label, and then one on the label of the clip's sum."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

import hierloss as hl


def build_training(fixed):
    torch.manual_seed(0)
    frames = torch.randn(16, 4, 3)  # 16 clips of 4 frames
    labels = frames @ torch.tensor([[0.5], [-0.3], [0.2]])
    totals = labels.sum(1)
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def run_faulty_step():
        total = 0
        for frame_index in range(frames.shape[1]):
            optimizer.zero_grad()
            output = model(frames[:, frame_index])
            mse_loss(output, labels[:, frame_index]).backward(retain_graph=True)
            optimizer.step()
            total = total + output
        optimizer.zero_grad()
        mse_loss(total, totals).backward()  # needs the weights that the frame steps have overwritten
        optimizer.step()

    levels = [hl.Level("frame", mse_loss), hl.Level("clip", mse_loss, aggregate="sum")]
    loop = hl.Loop(model, optimizer, levels)
    batch = hl.Clips(frames, {"frame": labels, "clip": totals})

    def run_fixed_step():
        return loop.step(batch)["clip"].item()

    return model, optimizer, run_fixed_step if fixed else run_faulty_step


if __name__ == "__main__":
    print(*hl.diagnose(*build_training(fixed=False)), sep="\n")
    _, _, run_step = build_training(fixed=True)
    losses = [run_step() for _ in range(1000)]
    print(f"Fixed: clip loss from {losses[0]:.1e} to {losses[-1]:.1e}")
