"""Contact sheets of what the network will see: the outliers first, then every series by site and name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from mskmri.console import progress
from mskmri.datasets.cache import Entry, ExamCache
from mskmri.datasets.prepared import MEASURES, Facts
from mskmri.datasets.shortcuts import sources_of
from mskmri.outputs import OutputFolder
from mskmri.reports.pages import to_bytes

_SIDE, _LINE, _GAP = 200, 22, 10
_PER_ROW, _ROWS = 3, 12
_COARSE = 12  # the side of the pictures that are compared
_FAR = 5  # robust standard deviations
_FAR_FACTOR = 1.5  # of a measure, against its group's median
_RARE = 3  # a group of fewer series is compared with all others


@dataclass
class Tile:
    """One series of one exam."""

    entry: Entry
    number: int
    caption: str
    oddness: float = 0.0
    oddity: str = ""  # why it is an outlier

    @property
    def facts(self) -> Facts:
        return self.entry.facts.each_series[self.number]

    @property
    def group(self) -> str:
        sources = filter(None, sources_of(self.entry.record, self.facts).values())
        return ", ".join(filter(None, [*sources, self.facts.description])) or "All exams"

    def slices(self, cache: ExamCache) -> torch.Tensor:
        """Those at a quarter, half and three quarters of the way through."""
        stack = cache.pixels(self.entry)[0].split(self.entry.facts.lengths)[self.number]
        return stack[[len(stack) * i // 4 for i in (1, 2, 3)]].float()


def tiles_of(entries: Sequence[Entry], captions: Sequence[str], cache: ExamCache) -> list[Tile]:
    """In the order of the sheets."""
    pairs = zip(entries, captions, strict=True)
    tiles = [Tile(entry, i, caption) for entry, caption in pairs for i in range(len(entry.facts.each_series))]
    looks = np.array(
        [torch.nn.functional.adaptive_avg_pool2d(t.slices(cache), _COARSE).mean(0).flatten() for t in tiles]
    )
    groups = defaultdict(list)
    for i, tile in enumerate(tiles):
        groups[tile.group].append(i)
    rare: list[int] = []
    for members in groups.values():
        if len(members) < _RARE:
            rare += members
        else:
            own = [tiles[i] for i in members]
            _rate(own, looks[members], own, looks[members])
    _rate([tiles[i] for i in rare], looks[rare], tiles, looks)
    if len(tiles) >= 10 * len(groups):
        for i in rare:
            tiles[i].oddity = tiles[i].oddity or "a rare site or series"
    return sorted(tiles, key=lambda t: (not t.oddity, "" if t.oddity else t.group, -t.oddness))


def _rate(tiles: Sequence[Tile], looks: np.ndarray, others: Sequence[Tile], their_looks: np.ndarray) -> None:
    usual = np.median(their_looks, axis=0)
    distances, theirs = (np.linalg.norm(own - usual, axis=1) for own in (looks, their_looks))
    typical = np.median(theirs)
    spread = max(1.4826 * np.median(np.abs(theirs - typical)), 0.1 * typical, 1e-6)
    for tile, distance in zip(tiles, distances, strict=True):
        tile.oddness = float((distance - typical) / spread)
        tile.oddity = "unusual picture" if tile.oddness > _FAR else ""
    for key, (name, unit) in MEASURES.items():
        median = np.median([value for other in others if (value := getattr(other.facts, key))] or [0])
        for tile in tiles:
            if median and (value := getattr(tile.facts, key)) and not 1 / _FAR_FACTOR <= value / median <= _FAR_FACTOR:
                tile.oddity = tile.oddity or f"{name} {value:g}{unit}, usually {median:g}"


def _rows(tiles: Sequence[Tile]) -> Iterator[tuple[str, Sequence[Tile]]]:
    for title, members in groupby(tiles, lambda tile: "Outliers" if tile.oddity else tile.group):
        own = list(members)
        for start in range(0, len(own), _PER_ROW):
            yield f"{title} ({len(own)})", own[start : start + _PER_ROW]


def draw_sheets(folder: OutputFolder, tiles: Sequence[Tile], cache: ExamCache) -> None:
    folder.remove("contact_sheet*.png")
    rows, font, width = list(_rows(tiles)), ImageFont.load_default(14), 3 * _SIDE + _GAP
    for page, start in enumerate(progress(range(0, len(rows), _ROWS), "Drawing", unit="sheet"), 1):
        sheet = Image.new("L", (width * _PER_ROW, _ROWS * (_SIDE + 4 * _LINE)), 40)
        pen, top, heading = ImageDraw.Draw(sheet), 0, None
        for title, row in rows[start : start + _ROWS]:
            if title != heading:
                pen.rectangle((0, top, sheet.width, top + _LINE), fill=225)
                pen.text((4, top + 3), heading := title, fill=0, font=font)
                top += _LINE + 2
            for place, tile in enumerate(row):
                pen.text((place * width + 2, top + 3), _caption(tile), fill=255, font=font)
                for i, image in enumerate(to_bytes(tile.slices(cache).clamp(0, 1).numpy())):
                    corner = place * width + i * _SIDE, top + 2 * _LINE
                    sheet.paste(Image.fromarray(image).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), corner)
            top += _SIDE + 2 * _LINE + _GAP
        with folder.writing(f"contact_sheet{f'_{page}' if page > 1 else ''}.png") as path:
            sheet.crop((0, 0, sheet.width, top)).save(path, compress_level=1)


def _caption(tile: Tile) -> str:
    about = f"{tile.oddity}; {tile.group}" if tile.oddity else f"{tile.facts.slices} slices  {tile.facts.series}"
    return f"{tile.entry.record.exam[-48:]}: {tile.caption[:30]}\n{about[:80]}"
