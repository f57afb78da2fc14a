"""A picture with a slider. Its frames are drawn beforehand, so it needs no kernel or network."""

import base64
import html
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from pacgibbs.experiments.plots import close

_ON_INPUT = (
    "const box = this.closest('.slider');"
    "box.querySelectorAll('img').forEach((each, i) => "
    "each.style.display = i == this.value ? 'block' : 'none');"
    "box.querySelector('output').textContent = box.querySelectorAll('img')[this.value].title"
)


@dataclass(frozen=True)
class Slider:
    frames: Mapping[str, bytes]  # a PNG for each position, by its caption
    first: int
    alt: str

    def __repr__(self) -> str:
        return f"{self.alt} It has a slider, with {len(self.frames)} positions."

    def _repr_html_(self) -> str:
        captions = [html.escape(caption) for caption in self.frames]
        pictures = [
            f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}" title="{caption}" '
            f'alt="{html.escape(self.alt)} {caption}" '
            f'style="display: {"block" if place == self.first else "none"}; max-width: 100%">'
            for place, (caption, png) in enumerate(zip(captions, self.frames.values(), strict=True))
        ]
        control = (
            f'<label><input type="range" min="0" max="{len(captions) - 1}" value="{self.first}" '
            f'autocomplete="off" style="width: 60%; height: 2em; vertical-align: middle" '
            "data-lm-suppress-shortcuts "  # or JupyterLab takes the arrow keys
            f'oninput="{_ON_INPUT}"> <output>{captions[self.first]}</output></label>'
        )
        return f'<div class="slider">{control}{"".join(pictures)}</div>'


def slider(
    draw: Callable[[Any], Figure], values: Mapping[str, Any], first: int, alt: str
) -> Slider:
    """`draw(value)` makes the picture for each of `values`, which go by their captions."""
    frames = {}
    for caption, value in values.items():
        figure, buffer = draw(value), io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        close(figure)
        frames[caption] = buffer.getvalue()
    return Slider(frames, first, alt)
