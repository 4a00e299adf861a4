"""Attention modules and their registry. `SE`, `CBAM` and `Triplet` also work as drop-in layers in any network."""

from zoo.attention.base import Attended, Attention, Gate, Gates, Link, State
from zoo.attention.cbam import CBAM
from zoo.attention.coord import Coord
from zoo.attention.dca_cbam import DCACBAM
from zoo.attention.dca_gc import DCAGC
from zoo.attention.dca_ge import DCAGE
from zoo.attention.dca_se import DCASE
from zoo.attention.dca_sk import DCASK
from zoo.attention.dca_triplet import DCATriplet
from zoo.attention.eca import ECA
from zoo.attention.gc import GC
from zoo.attention.ge import GE
from zoo.attention.identity_init import IdentityInit
from zoo.attention.se import SE
from zoo.attention.simam import SimAM
from zoo.attention.sk import SK
from zoo.attention.state import state_of, with_state
from zoo.attention.triplet import Triplet

__all__ = [
    "BLOCKS",
    "CBAM",
    "ECA",
    "GC",
    "GE",
    "SE",
    "Attended",
    "Attention",
    "Coord",
    "Gate",
    "Gates",
    "IdentityInit",
    "Link",
    "SimAM",
    "State",
    "Triplet",
    "state_of",
    "with_state",
]

BLOCKS: dict[str, type[Attention]] = {
    "se": SE,
    "cbam": CBAM,
    "triplet": Triplet,
    "dca_se": DCASE,
    "dca_cbam": DCACBAM,
    "dca_triplet": DCATriplet,
    "eca": ECA,
    "gc": GC,
    "dca_gc": DCAGC,
    "ge": GE,
    "dca_ge": DCAGE,
    "sk": SK,
    "dca_sk": DCASK,
    "coord": Coord,
    "simam": SimAM,
}
"""The attention block registry. Each entry defines a `{name}_{parent}` architecture for every parent network.

`zoo.register_block` adds a `RegisteredBlock`, which stands in for a class.
"""
