"""The rows of a comparison: overlays and settings, or the papers' named sets with their published figures."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mskmri.config.settings import from_text
from mskmri.config.workflows import find_overlay
from mskmri.errors import UserError
from mskmri.files import digest, read_json

SETS = read_json(Path(__file__).with_name("sets.json"))


@dataclass
class Row:
    name: str
    spec: str
    overlays: list[Path] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)
    is_papers: bool = False  # it comes from one of the papers' sets

    @property
    def defaults(self) -> dict[str, Any]:
        """The papers' rows decide as the papers do."""
        return {"operating_point": "accuracy"} if self.is_papers else {}

    @property
    def folder(self) -> str:
        readable = re.sub(r"[^\w+=-]+", "_", self.spec)
        return (
            readable if readable == self.spec and len(readable) <= 80 else f"{readable[-60:]}-{digest(self.spec)[:6]}"
        )


def parse_rows(words: Sequence[str], bundle: Path) -> list[Row]:
    """Each word is a set's name, `default`, or overlays and `name=value` settings joined by `+`."""
    name = read_json(bundle / "configs/metadata.json")["name"]
    own = [entry for found in SETS.values() if found["bundle"] == name for entry in found["rows"]]
    published = {entry["row"]: entry["published"] for entry in own if "published" in entry}
    rows: dict[str, Row] = {}
    for word in words or ["default", "recommended"]:
        if word in SETS and SETS[word]["bundle"] not in (name, None):
            raise UserError(f"the set {word} is for the bundle {SETS[word]['bundle']}.")
        for entry in SETS[word]["rows"] if word in SETS else [{"name": word, "row": word}]:
            row = Row(entry["name"], entry["row"], published=published.get(entry["row"], {}))
            row.is_papers = word in SETS and bool(SETS[word]["bundle"])
            for part in row.spec.split("+"):
                key, equals, value = part.partition("=")
                if equals:
                    row.settings[key] = from_text(key, value)
                elif part != "default":
                    row.overlays.append(find_overlay(part, bundle))
            rows.setdefault(row.spec, row)
    return list(rows.values())
