"""A picture with a slider. Its frames are drawn beforehand, so it needs no kernel or network."""

import base64
import html
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from pacgibbs.experiments.plots import close

# One picture, whose source changes: a viewer that strips styles and scripts still shows just one.
_ON_INPUT = (
    "const box = this.closest('.slider'), frame = JSON.parse(this.dataset.frames)[this.value];"
    "box.querySelector('output').textContent = frame[0];"
    "box.querySelector('img').src = frame[1]"
)


@dataclass(frozen=True)
class Slider:
    frames: Mapping[str, bytes]  # a PNG for each position, by its caption
    first: int
    alt: str

    def __repr__(self) -> str:
        return f"{self.alt} It has a slider, with {len(self.frames)} positions."

    def _repr_html_(self) -> str:
        frames = [
            (caption, f"data:image/png;base64,{base64.b64encode(png).decode()}")
            for caption, png in self.frames.items()
        ]
        caption, source = frames[self.first]
        control = (
            f'<label><input type="range" min="0" max="{len(frames) - 1}" value="{self.first}" '
            f'autocomplete="off" style="width: 60%; height: 2em; vertical-align: middle" '
            "data-lm-suppress-shortcuts "  # or JupyterLab takes the arrow keys
            f'data-frames="{html.escape(json.dumps(frames))}" oninput="{_ON_INPUT}"> '
            f"<output>{html.escape(caption)}</output></label>"
        )
        picture = f'<img src={source!r} alt="{html.escape(self.alt)}" style="max-width: 100%">'
        return f'<div class="slider">{control}<br>{picture}</div>'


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
