import pytest
from torch import nn

import zoo
from zoo.attention import BLOCKS


class RowGate(nn.Module):
    """An ordinary module, with one gate for each row."""

    def __init__(self, channels, kernel_size=3):
        super().__init__()
        self.conv = nn.Conv1d(channels, 1, kernel_size, padding=kernel_size // 2)

    def forward(self, x):
        return x * self.conv(x.mean(3)).sigmoid()[..., None]


@pytest.fixture(autouse=True)
def register_row_gate():
    """Register "rowgate" for one test, and then remove every block that the test registered."""
    built_in_names = set(BLOCKS)
    zoo.register_block("rowgate", RowGate)
    yield
    for name in BLOCKS.keys() - built_in_names:
        del BLOCKS[name]
