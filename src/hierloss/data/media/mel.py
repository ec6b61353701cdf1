"""Feature extractors that convert audio samples to frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_POWER_FLOOR = 1e-10  # For samples from -1 to 1.
_MIN_FILTER_PEAK = 0.25


class LogMel(nn.Module):
    """Log-mel spectrogram: maps mono samples `[..., S]` to `[..., ceil(S / hop), bands]`.

    Frame t is a Hann window of two hops, centred on samples `t * hop` to `(t + 1) * hop`. Most values are
    between -2 and 2.

    Args:
        rate: The sample rate in Hz.
        hop: Samples per frame.
        bands: The number of triangular filters, evenly spaced on the mel scale from 0 to `rate / 2`.
        pad_fft: Whether to zero-pad the FFT until each filter has a frequency bin near its peak. Otherwise a
            filter that is narrower than the bin spacing may contain no bin.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, rate: int, hop: int, bands: int, *, pad_fft: bool = True) -> None:
        super().__init__()
        self.hop = hop
        self.fft_size = 2 * hop
        filters = _create_mel_filters(rate, self.fft_size, bands)
        while pad_fft and filters.amax(0).min() < _MIN_FILTER_PEAK:
            self.fft_size *= 2
            filters = _create_mel_filters(rate, self.fft_size, bands)
        # Padding multiplies the number of bins, so the weights are divided by the same factor.
        self.register_buffer("filters", filters * (2 * hop / self.fft_size), persistent=False)
        self.register_buffer("window", torch.hann_window(2 * hop) / hop, persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        return self._convert_to_log_mel(self._compute_power(samples))

    def transform_channels(self, samples: Tensor) -> Tensor:
        """Return the frames of `samples` `[channels, S]` from their mean power, which ignores their phase."""
        power = sum(map(self._compute_power, samples), samples.new_zeros(()))
        return self._convert_to_log_mel(power / len(samples))

    def _compute_power(self, samples: Tensor) -> Tensor:
        left_padding = self.hop // 2
        padded = F.pad(samples, (left_padding, 2 * self.hop - left_padding - 1))
        spectrum = torch.fft.rfft(padded.unfold(-1, 2 * self.hop, self.hop) * self.window, self.fft_size)
        return torch.view_as_real(spectrum).square().sum(-1)

    def _convert_to_log_mel(self, power: Tensor) -> Tensor:
        return (power @ self.filters + _POWER_FLOOR).log() / 4 + 3


class SampleFrames(nn.Module):
    """Maps samples `[..., S]` to frames `[..., ceil(S / hop), hop]`. The last frame is zero-padded."""

    def __init__(self, hop: int) -> None:
        super().__init__()
        self.hop = hop

    def forward(self, samples: Tensor) -> Tensor:
        return F.pad(samples, (0, self.hop - 1)).unfold(-1, self.hop, self.hop)


def _create_mel_filters(sample_rate: int, fft_size: int, band_count: int) -> Tensor:
    """Return the triangular filter weights `[fft_size // 2 + 1, band_count]`."""
    max_mel = torch.tensor(sample_rate / 2 / 700).log1p()
    edges = 700 * (torch.linspace(0, 1, band_count + 2) * max_mel).expm1()
    widths = edges.diff()
    frequencies = torch.fft.rfftfreq(fft_size, 1 / sample_rate)[:, None]
    rising = (frequencies - edges[:-2]) / widths[:-1]
    falling = (edges[2:] - frequencies) / widths[1:]
    return rising.minimum(falling).clamp_min(0)
