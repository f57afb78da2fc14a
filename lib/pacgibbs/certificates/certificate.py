"""What the certify functions return: a bound, what it rests on, and the model that it covers."""

import html
import inspect
import math
import os
import textwrap
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from pacgibbs.certificates import (
    arithmetic,
    behaviour,
    comparison,
    explanation,
    provenance,
    stored_json,
    weights,
)
from pacgibbs.certificates.comparison import Verdict
from pacgibbs.certificates.scoring import Scored
from pacgibbs.certificates.stored_json import FORMAT
from pacgibbs.intake import returned
from pacgibbs.intake.calling import CASTS
from pacgibbs.intake.copying import evaluated_copy, overrides_modes, private_copy
from pacgibbs.intake.data.labels import class_names
from pacgibbs.intake.fresh import Standardised
from pacgibbs.intake.user_loss import Loss, in_our_order
from pacgibbs.support.printing import chance, rounded_up

_OLD = "this certificate was made before format 3, and names no data"
_IN_MEMORY = "model", "_loss", "_tried", "_as_issued"


class CertificateWarning(UserWarning):
    """The certificate was issued, but there is a reason to look closer."""


def warn_caller(sentence: str) -> None:
    """Name the line that called the library. Python shows a sentence once for each line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "pacgibbs":
        frame, level = frame.f_back, level + 1
    warnings.warn(sentence, CertificateWarning, stacklevel=level)


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate:
    """A bound on one model's risk, and what it rests on. The certify functions make these.

    If `rigorous`, then under `assumptions` and with probability at least 1 − `delta`, the risk of
    `model` on new examples is at most `bound`. Otherwise `bound` is an estimate. The risk is the
    error rate, unless the certificate was made with another loss.

    Attributes:
        bound: The upper limit on the risk.
        delta: The chance that it is allowed to fail.
        rigorous: Whether it is a guarantee.
        empirical_risk: The risk on the examples that were scored.
        n: Their number.
        complexity: In nats: what the bound pays for having learned from those examples.
        assumptions: What the bound rests on, in sentences.
        warnings: Reasons to look closer, in sentences.
        method: "holdout", "gaussian", "annealed" or "gibbs".
        name: What the model is called.
        settings: How the certificate was made.
        model: The very model that was scored.
        class_bounds: With `per_class`, a bound for each class. These hold together with `bound`.
        provenance: The data's digests, the scored rows, and the versions, device and threads.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> model = torch.nn.Linear(3, 2)
        >>> text = certify_holdout(model, data).to_json()
        >>> certificate = Certificate.from_json(text, torch.nn.Linear(3, 2))
        >>> certificate.verify(data)
        >>> certificate.covers(model)
        True
    """

    method: str
    name: str
    bound: float
    empirical_risk: float
    n: int
    delta: float
    rigorous: bool
    complexity: float
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: Any = field(default=None, compare=False)
    class_bounds: Mapping[Any, float] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict, compare=False)
    _parts: Mapping[str, Any] = field(default_factory=dict)  # the counts behind a hold-out's bounds
    _observed: Mapping[str, Any] = field(default_factory=dict)  # what `explain` draws on
    _weights: weights.Weights = field(default_factory=dict)
    _behaviour: behaviour.Behaviour = field(default_factory=dict, compare=False)
    _loss: Loss | None = field(default=None, compare=False)
    _tried: comparison.Tried = field(default=(), compare=False)  # never written or pickled
    # `rigorous` and `warnings` as they were stored, while `model` cannot be told.
    _as_issued: Mapping[str, Any] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not (0 <= self.bound <= 1 and math.isfinite(self.complexity)):
            raise ValueError(f"bound {self.bound} with complexity {self.complexity} is no bound")
        if self.model is not None and not self._weights:
            object.__setattr__(self, "_weights", weights.encoded(self.model, *self._stored_as))
            self._remind(self.model)

    def __getstate__(self) -> dict[str, Any]:
        """A loss is often a lambda, which could not be pickled, and examples are private."""
        return vars(self) | {"_loss": None, "_tried": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks the fields that came later."""
        makers = {each.name: each.default_factory for each in fields(self)}
        vars(self).update({name: make() for name, make in makers.items() if callable(make)} | state)

    def explain(self) -> str:
        """Where the bound comes from, what a hold-out would give, and what might tighten it."""
        return explanation.explained(self, self._summary()[0], self._observed)

    def covers(self, model: Any, data: Any = None, *, loss: Loss | None = None) -> bool:
        """Whether `model` does what the certified one did. If that cannot be told, it warns.

        Args:
            model: A module, an estimator or a function.
            data: The examples that were certified. With them, their predictions decide.
            loss: With `data`: the certificate's own loss, if it has one and was read from JSON.

        Returns:
            True if there is evidence that it is the certified model.
        """
        verdict, _ = self._verdict(self._copy_of(model), model, data, loss)
        if verdict.kind == "untold":
            warn_caller(self._untold(verdict))
        return verdict.kind == "same"

    def verify(self, data: Any, *, loss: Loss | None = None) -> None:
        """Check the certificate against its data. A ValueError names whatever differs.

        This compares the model with the stored weights, and the data with its digest. It scores the
        same rows again, and recomputes the bound. Only a rerun can check `complexity`. If the model
        could not be told, the certificate is afterwards as it was issued.

        Args:
            data: The examples that were certified, in any form.
            loss: The certificate's own loss, if it has one and was read from JSON.
        """
        if self.model is None:
            raise ValueError("there is no model to score: pass one to Certificate.from_json")
        arithmetic.require_consistent(self, self._parts)
        if data is None or not self.provenance:
            raise ValueError("there is nothing to score: pass `data`" if self.provenance else _OLD)
        verdict, scored = self._verdict(self._copy_of(self.model), self.model, data, loss)
        if verdict.kind == "another":
            raise ValueError(f"the model is not the certified one: {verdict.reason}")
        if self._as_issued or "reading" not in self._behaviour:
            self._settle(verdict, scored)

    def to_json(self, *, frozen: bool = True) -> str:
        """Everything, a module's weights included, but no code and no example.

        Args:
            frozen: If False, frozen weights are left out, and only their digests are kept.

        Returns:
            The text.
        """
        saved = (each.name for each in fields(self) if each.name not in _IN_MEMORY)
        content = {"format": FORMAT} | {name.lstrip("_"): getattr(self, name) for name in saved}
        content |= self._as_issued or {}
        content["class_bounds"] = list(self.class_bounds.items())  # JSON's keys are only text
        content["behaviour"] = behaviour.shareable(self._behaviour, self.model)
        if not frozen:
            if self.model is None:
                raise ValueError("only the model knows what is frozen: pass it to from_json")
            named = self.model.named_parameters(remove_duplicate=False) if self._weights else ()
            fixed = [name for name, each in named if not each.requires_grad]
            content["weights"] = weights.abridged(self._weights, fixed)
        return stored_json.written(content)

    @classmethod
    def from_json(
        cls,
        text: str | bytes | os.PathLike[str],
        model: Any = None,
        data: Any = None,
        *,
        loss: Loss | None = None,
    ) -> "Certificate":
        """Read what `to_json` wrote, or the file that holds it, and recompute its bound.

        Given a module, the weights go into a copy of it. Another model is refused. One that cannot
        be told from the certified one gives a warning, and a certificate that is not rigorous.

        Args:
            text: The JSON, or the `Path` of a file that holds it.
            model: The model's code. Without it, `.model` is None and all else is kept.
            data: The examples that were certified. An estimator or a function needs them.
            loss: With `data`: the certificate's own loss, if it has one.

        Returns:
            The certificate.
        """
        content = stored_json.parsed(text)
        try:
            version = content.pop("format")
            content |= {name: tuple(content[name]) for name in ("assumptions", "warnings")}
            content["class_bounds"] = dict(content.get("class_bounds", ()))
            for name in ("weights", "observed", "behaviour", "parts"):
                content[f"_{name}"] = content.pop(name, {})
            certificate = cls(**content)
            if version >= 3:
                arithmetic.require_consistent(certificate, certificate._parts)
        except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"text is not a certificate: {error}") from error
        if model is not None:
            certificate._open_with(model, data, loss)
        elif data is not None:
            raise ValueError("`data` is for telling a model, so pass the model too")
        return certificate

    @property
    def _stored_as(self) -> tuple[list[str], int]:
        """The buffers kept beside the state dict, and the format whose rules the weights follow."""
        return self._behaviour.get("buffers", []), FORMAT if self._behaviour else 1

    def _copy_of(self, model: Any) -> Any:
        """Before format 3, which has a provenance, a model's own `eval()` was not called."""
        return evaluated_copy(model) if self.provenance else private_copy(model)

    def _remind(self, model: Any) -> None:
        if known := self._behaviour:
            call, classes = behaviour.call_of(known), class_names(self.settings.get("classes"))
            returned.remind(
                model, call, known.get("columns", []), classes, known.get("tensors", True)
            )

    def _verdict(
        self, copied: Any, own: Any, data: Any, loss: Loss | None
    ) -> tuple[Verdict, Scored | None]:
        """On `own`, of which `copied` is a copy. With `data`, also the scoring that it rests on."""
        odd = comparison.other_weights(copied, self._weights, *self._stored_as)
        verdict = comparison.without_data(self._behaviour, odd, self._tried, copied, own)
        if verdict.kind == "another" or data is None or not self.provenance:
            return verdict, None
        self._remind(copied)
        scored = provenance.rescored(self, copied, data, in_our_order(loss) or self._loss)
        if difference := provenance.difference(self, scored):
            return Verdict("another", difference), None
        doubts = [each for each in scored.doubts if each not in self.warnings]
        if doubts and verdict.kind != "same":
            return Verdict("untold", f"scoring it raised a doubt. {doubts[0].rstrip('.')}"), None
        return Verdict("same"), scored

    def _open_with(self, own: Any, data: Any, loss: Loss | None) -> None:
        """With the stored weights if they fit, or else as it is, as for a merged adapter."""
        reasons, candidates = [], [(self._copy_of(own), own)]
        if isinstance(own, nn.Module) and self._weights:
            try:
                loaded = self._loaded(self._copy_of(own))
                candidates.insert(0, (loaded, loaded))
            except ValueError as error:
                reasons.append(str(error))
        for model, original in candidates:
            verdict, scored = self._verdict(private_copy(model), original, data, loss)
            # Without the stored weights, there must be some sign that it could be the same.
            if verdict.kind == "untold" and reasons and not behaviour.takes(model, self._behaviour):
                continue
            if verdict.kind != "another":
                break
            reasons.append(f"model does not fit the certificate: {verdict.reason}")
        else:
            raise ValueError(f"{reasons[0]}. Supply the same code, with the same settings.")
        self._remind(model)
        whole = weights.completed(self._weights, weights.encoded(model, *self._stored_as))
        vars(self).update(model=model, _weights=whole)
        self._settle(verdict, scored)

    def _loaded(self, model: nn.Module) -> nn.Module:
        if self.settings.get("standardise") and not isinstance(model, Standardised):
            model = Standardised(model, self._weights["mean"]["shape"][0]).eval()
        # If `eval()` merges trained weights into frozen ones that were left out, it goes last.
        merges = weights.left_out(self._weights) and overrides_modes(model.modules())
        weights.load(model.train() if merges else model, self._weights, *self._stored_as)
        return model.eval() if merges else model

    def _settle(self, verdict: Verdict, scored: Scored | None) -> None:
        """Make the certificate say what is now known of its `model`."""
        issued = self._as_issued or {"rigorous": self.rigorous, "warnings": self.warnings}
        if verdict.kind == "untold":
            warn_caller(sentence := self._untold(verdict))
            said = (*issued["warnings"], sentence)
            vars(self).update(rigorous=False, warnings=said, _as_issued=issued)
            return
        vars(self).update(issued, _as_issued=None)
        if scored and "reading" not in self._behaviour:  # an earlier format gains what it lacks
            data = self.provenance["data"] | {"sums": scored.sums}
            # The copy that was scored converted its own inputs, which the user's model does not.
            known = self._behaviour | scored.behaviour | {"call": self._behaviour["call"]}
            if known.get("operations") and (trace := behaviour.trace_of(self.model, known)):
                known["operations"] = trace.digest
            vars(self).update(_behaviour=known, provenance={**self.provenance, "data": data})
        if scored:
            vars(self).update(_tried=scored.tried)

    def _untold(self, verdict: Verdict) -> str:
        if not self.provenance:
            return f"Whether this is the certified model cannot be told: {_OLD}. Certify it again."
        return (
            f"Whether this is the certified model cannot be told: {verdict.reason}. Pass the "
            "certified examples as `data` to covers() or from_json(), or call verify(data)."
        )

    def _summary(self) -> tuple[str, dict[str, str]]:
        bound, delta = f"{rounded_up(self.bound):.4f}", chance(self.delta)
        if self.rigorous:
            risk = "mean loss" if "loss" in self.settings else "error rate"
            verdict = f"{risk} at most {bound}, except with probability {delta}"
        else:
            verdict = f"estimated bound {bound} at δ = {delta}; NOT A GUARANTEE"
        rows = {
            "method": self.method,
            "empirical risk": f"{self.empirical_risk:.4f} on {self.n:,} examples",
            "complexity": f"{self.complexity:.1f} nats",
        }
        for label, own in self.class_bounds.items():
            rows[f"class {label!r}"] = f"at most {rounded_up(own):.4f}"
        if cast := CASTS.get(self._behaviour.get("call", {}).get("cast"), ""):
            rows["inputs"] = f"the model takes {cast}, so they were converted"
        if self._observed.get("constant"):
            rows["note"] = "the model predicts one class for every example; see explain()"
        return f"{self.name}: {verdict}", rows

    def _notes(self) -> dict[str, tuple[str, ...]]:
        notes = {"Warnings": self.warnings, "Assumptions": self.assumptions}
        return {title: items for title, items in notes.items() if items}

    def __repr__(self) -> str:
        headline, rows = self._summary()
        lines = [headline, *(f"  {label:15} {value}" for label, value in rows.items())]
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
