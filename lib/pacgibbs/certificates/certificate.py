"""What the certify functions return: a bound, what it rests on, and the model that it covers."""

import base64
import hashlib
import html
import json
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs.certificates.models import frozen_copy
from pacgibbs.files import NewerFormatError

FORMAT = 1
Weights = dict[str, dict[str, Any]]  # for each tensor: its dtype, shape and little-endian bytes


class CertificateWarning(UserWarning):
    """The certificate was issued, but there is a reason to look closer."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate:
    """If `rigorous`, then under `assumptions` and with probability at least 1 − `delta`, the
    error rate of `model` on new examples is at most `bound`. Otherwise `bound` is an estimate.
    """

    method: str
    name: str
    bound: float
    empirical_risk: float
    n: int  # the examples that were scored
    delta: float
    rigorous: bool
    complexity: float  # in nats: what the bound pays for having learned from those examples
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: nn.Module | None = field(default=None, compare=False)
    _weights: Weights = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (0 <= self.bound <= 1 and math.isfinite(self.complexity)):
            raise ValueError(f"bound {self.bound} with complexity {self.complexity} is no bound")
        if self.model is not None and not self._weights:
            object.__setattr__(self, "_weights", _encoded(self.model))

    def covers(self, model: nn.Module) -> bool:
        """Whether `model` has exactly the certified weights. Its code cannot be checked."""
        return _encoded(model) == self._weights

    def to_json(self) -> str:
        """Everything, the model's weights included, but no code."""
        saved = (each.name for each in fields(self) if each.name != "model")
        content = {"format": FORMAT} | {name.lstrip("_"): getattr(self, name) for name in saved}
        return json.dumps(content | {"checksum": _checksum(content)}, allow_nan=False, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, model: nn.Module | None = None) -> "Certificate":
        """Read what `to_json` wrote. The weights go into a copy of `model`, if one is given."""
        content = _parsed(text)
        weights = content.pop("weights")
        if model is not None:
            model = frozen_copy(model)
            try:
                model.load_state_dict({name: _decoded(each) for name, each in weights.items()})
            except RuntimeError as error:
                raise ValueError(f"model does not fit the certified weights: {error}") from error
            if _encoded(model) != weights:
                raise ValueError("model does not fit the certified weights: its dtypes differ")
        content |= {name: tuple(content[name]) for name in ("assumptions", "warnings")}
        return cls(**content, model=model, _weights=weights)

    def _summary(self) -> tuple[str, dict[str, str]]:
        bound = f"{math.ceil(self.bound * 1e4) / 1e4:.4f}"  # rounded up, so that it stays true
        if self.rigorous:
            verdict = f"error rate at most {bound}, except with probability {self.delta:g}"
        else:
            verdict = f"estimated bound {bound} at δ = {self.delta:g}; NOT A GUARANTEE"
        rows = {
            "method": self.method,
            "empirical risk": f"{self.empirical_risk:.4f} on {self.n:,} examples",
            "complexity": f"{self.complexity:.1f} nats",
        }
        return f"{self.name}: {verdict}", rows

    def _notes(self) -> dict[str, tuple[str, ...]]:
        notes = {"Warnings": self.warnings, "Assumptions": self.assumptions}
        return {title: items for title, items in notes.items() if items}

    def __repr__(self) -> str:
        headline, rows = self._summary()
        lines = [headline, *(f"  {label:16}{value}" for label, value in rows.items())]
        for title, items in self._notes().items():
            lines.append(f"{title}:")
            for item in items:
                lines += textwrap.wrap(item, 96, initial_indent="  - ", subsequent_indent="    ")
        # A name must not be able to send a terminal its control codes.
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

    def _repr_html_(self) -> str:
        def text(tag: str, content: str) -> str:
            return f'<{tag} style="text-align:left">{html.escape(content)}</{tag}>'

        headline, rows = self._summary()
        cells = (
            f"<tr>{text('th', label)}{text('td', value)}</tr>" for label, value in rows.items()
        )
        parts = [f"<p>{text('b', headline)}</p><table>", *cells, "</table>"]
        for title, items in self._notes().items():
            parts += [text("p", f"{title}:"), "<ul>", *(text("li", x) for x in items), "</ul>"]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _parsed(text: str | bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"text is not a certificate's JSON: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("text is not a certificate: it has no format version")
    if (version := content["format"]) > FORMAT:
        raise NewerFormatError(
            f"this certificate has format {version}. Upgrade pacgibbs to read it."
        )
    if content.pop("checksum", None) != _checksum(content) or "weights" not in content:
        raise ValueError("the certificate is damaged or was edited: its checksum is wrong")
    del content["format"]
    return content


def _encoded(model: nn.Module) -> Weights:
    def encode(tensor: Tensor) -> dict[str, Any]:
        raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": [*tensor.shape], "data": base64.b64encode(raw).decode()}

    state = model.state_dict()
    return {
        name: encode(value.dequantize() if value.is_quantized else value.to_dense())
        for name, value in state.items()
        if isinstance(value, Tensor)
    }


def _decoded(entry: Mapping[str, Any]) -> Tensor:
    dtype, raw = getattr(torch, entry["dtype"]), bytearray(base64.b64decode(entry["data"]))
    values = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
    return values.reshape(entry["shape"])
