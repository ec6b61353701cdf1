"""Measure the time of diagnose on ResNet-18, as a multiple of one training step."""

import statistics
import time

import torch
from torch import nn

import hierloss as hl


def create_convolution(in_channels, out_channels, kernel_size, stride=1):
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = create_convolution(in_channels, out_channels, 3, stride)
        self.conv2 = create_convolution(out_channels, out_channels, 3)
        self.shortcut = (
            nn.Identity() if stride == 1 else create_convolution(in_channels, out_channels, 1, stride)
        )

    def forward(self, inputs):
        return (self.conv2(self.conv1(inputs).relu_()) + self.shortcut(inputs)).relu_()


def create_resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [create_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = map(ResidualBlock, widths, widths[1:])
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def measure_cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def report_cost(batch_size, image_size, omit_stem_parameters):
    model = create_resnet18()
    optimizer = torch.optim.SGD(
        (model[1:] if omit_stem_parameters else model).parameters(), lr=0.01, momentum=0.9
    )
    images = torch.randn(batch_size, 3, image_size, image_size)
    labels = torch.randint(1000, (batch_size,))

    def run_step():
        model.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    findings = []
    step_times = [measure_cpu_seconds(run_step) for _ in range(4)][1:]
    diagnose_seconds = measure_cpu_seconds(lambda: findings.extend(hl.diagnose(model, optimizer, run_step)))
    step_seconds = statistics.median(step_times + [measure_cpu_seconds(run_step) for _ in range(2)])
    kinds = [finding.kind for finding in findings]
    print(
        f"{batch_size} x {image_size} x {image_size}: step {step_seconds:.3f} s, "
        f"diagnose {diagnose_seconds:.2f} s = {diagnose_seconds / step_seconds:.1f} steps {kinds}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for batch_size, image_size in [(4, 32), (8, 224)]:
        for omit_stem_parameters in (False, True):
            report_cost(batch_size, image_size, omit_stem_parameters)
