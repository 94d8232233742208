"""How a picture becomes a model's input, and which tokens stand for it in a prompt. Lengths are pixels."""

from typing import Annotated, Literal

import msgspec

Side = Annotated[int, msgspec.Meta(gt=0, le=2**14)]
_Number = Annotated[int, msgspec.Meta(gt=0, le=2**28)]
_Level = Annotated[int, msgspec.Meta(ge=0, le=255)]

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]  # in Pillow's order


class _Step(msgspec.Struct, frozen=True, tag=True, tag_field="step"):
    pass


class Stretch(_Step, frozen=True):
    height: Side
    width: Side


class ShortSide(_Step, frozen=True):
    """Scales the shorter side to this length."""

    length: Side


class LongSide(_Step, frozen=True):
    """Scales the longer side to this length, and the other to an even one."""

    length: Side


class NearLongSide(_Step, frozen=True):
    """Scales the longer side to this length, and the other to the nearest that is no less than `least`."""

    length: Side
    least: Side


class WholeTiles(_Step, frozen=True):
    """Stretches both sides up to whole tiles."""

    tile: Side


class NearestGrid(_Step, frozen=True):
    """Stretches to the grid, of `least` to `most` tiles, whose aspect is nearest."""

    height: Side  # of a tile
    width: Side
    least: Side
    most: Side


class Within(_Step, frozen=True):
    """Shrinks to fit a box, and then stretches both sides up to whole cells."""

    cell: Side
    height: Side
    width: Side


class AreaBetween(_Step, frozen=True):
    """Rounds both sides to whole cells, and scales only to keep the area from `least` to `most`."""

    cell: Side
    least: _Number
    most: _Number
    widens: bool = False  # a side that is shorter than a cell first scales the picture up


class FillCells(_Step, frozen=True):
    """Scales to as many whole cells as the aspect allows, up to `most`."""

    cell: Side
    most: Side


class CenterCrop(_Step, frozen=True):
    """A picture that is smaller gets a black border."""

    height: Side
    width: Side


class PadToSquare(_Step, frozen=True):
    color: tuple[_Level, _Level, _Level]


InCells = Within | AreaBetween | FillCells
_Resize = Stretch | ShortSide | LongSide | NearLongSide | WholeTiles | NearestGrid | InCells
Step = _Resize | CenterCrop | PadToSquare


class Tiles(msgspec.Struct, frozen=True):
    """Cuts the picture up, row by row. Several tiles are followed by an overview of the same size."""

    height: Side
    width: Side
    overview: Literal["source", "resized"]  # the picture that it is made from


class Patches(msgspec.Struct, frozen=True):
    """Flattens the picture to [patches, values]."""

    side: Side
    merge: Side = 1  # the patches of each square of this many by this many come together
    frames: Side = 1  # copies of each channel, for a model that also takes video
    channels_last: bool = False


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The text that replaces the template's placeholder: for each tile or cell, a label and then its rows.

    A label may have ${row}, ${column} and ${index}, which count from 1.
    """

    placeholder: str
    row_token: str  # a row of the tower's output stands in for each
    rows: _Number  # for each tile or cell
    alone: str = ""  # the label where there is only one
    first: str = ""
    next: str = ""  # of a further one in a line
    line: str = ""  # of one that starts a further line
    overview: str = ""
    end: str = ""
    adds_bos: bool = False  # to every chat whose template does not write it


class PictureRecipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """The steps, the tiles, `level * gain + bias` for each channel, and then the patches."""

    steps: tuple[Step, ...]
    filter: Filter
    gain: tuple[float, float, float]
    bias: tuple[float, float, float]
    bgr: bool = False
    tiles: Tiles | None = None
    patches: Patches | None = None
    layout: Layout | None = None  # None for a classifier

    @property
    def cell(self) -> int | None:
        """The side of the square that one row stands for, if their number depends on the picture's size."""
        return next((step.cell for step in self.steps if isinstance(step, InCells)), None)
