"""A streaming keyword spotter, from a PyTorch module to C sources for an Ethos-U55.

    python examples/keyword_spotter.py

The weights and the audio features are random: put your own in their place.
"""

import torch
from torch import Tensor, nn

import tosac


class CausalConv(nn.Module):
    """Keeps the frames that its kernel still needs from earlier calls."""

    def __init__(self, inputs: int, outputs: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 3, dilation=dilation)
        self.register_buffer("history", torch.zeros(1, inputs, 2 * dilation))

    def forward(self, frames: Tensor) -> Tensor:
        window = torch.cat([self.history, frames], 2)
        self.history.copy_(window[:, :, frames.shape[2] :])
        return self.conv(window).relu()


class KeywordSpotter(nn.Module):
    """Takes four frames of 40 features, and scores 12 words."""

    def __init__(self) -> None:
        super().__init__()
        self.tcn = nn.Sequential(CausalConv(40, 32, 1), CausalConv(32, 32, 2), CausalConv(32, 32, 4))
        self.gru = nn.GRUCell(32, 48)
        self.words = nn.Linear(48, 12)
        self.register_buffer("hidden", torch.zeros(1, 48))

    def forward(self, frames: Tensor) -> Tensor:
        hidden = self.gru(self.tcn(frames).mean(2), self.hidden)
        self.hidden.copy_(hidden)
        return self.words(hidden)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = KeywordSpotter().eval()
    recording = list(torch.randn(100, 1, 40, 4))  # consecutive pieces of one stream

    compiled = tosac.compile(
        model, recording[0], target="ethos-u55-128", calibration=recording, formats="c", name="kws"
    )
    compiled.save("build/kws")
    print(compiled.report)

    scores = [compiled(frames) for frames in recording]  # the state carries over, until compiled.reset()
    print("Last word:", int(scores[-1].argmax()))
