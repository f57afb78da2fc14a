"""What a reviewer needs to check a certificate against its data, or to make it again."""

import base64
import platform
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pacgibbs.certificates import arithmetic, scoring
from pacgibbs.intake.data.examples import gathered, scored_rows
from pacgibbs.intake.data.labels import Classes
from pacgibbs.intake.returned import classes_of
from pacgibbs.intake.tally import Tally
from pacgibbs.intake.user_loss import Loss
from pacgibbs.small_data.holdout_bounds import level_counts
from pacgibbs.support.progress import bar
from pacgibbs.support.version import VERSION

if TYPE_CHECKING:
    from pacgibbs.certificates.certificate import Certificate


def provenance_of(scored: scoring.Scored, sample: Tensor | None, examples: int) -> dict[str, Any]:
    """`sample` names the rows that were scored. None stands for all."""
    return {
        "data": scored.findings.digests | {"sums": scored.sums},
        "examples": examples,
        "scored_rows": "all" if sample is None else _marked(sample, examples),
        "pacgibbs": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "device": torch.cuda.get_device_name("cuda") if scored.device == "cuda" else scored.device,
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
    }


def parts_of(tally: Tally, labels: int) -> dict[str, Any]:
    """The counts behind a hold-out's bounds. `labels` is the number of classes that have one."""

    def part(label: int | None) -> dict[str, Any]:
        count = tally.count
        n = count.n if label is None else count.examples[label]
        if not tally.loss:
            return {"n": n, "errors": round(count.total) if label is None else count.errors[label]}
        return {"n": n, "levels": level_counts(tally.levels[label]) if n else []}

    return part(None) | {"classes": [part(label) for label in range(labels)]}


def _marked(rows: Tensor, count: int) -> str:
    """A bit for each row, in base64."""
    if len(rows) == count:
        return "all"
    bits = np.zeros(count, bool)
    bits[rows.cpu().numpy()] = True
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def rescored(
    certificate: "Certificate", model: Any, data: Any, loss: Loss | None
) -> scoring.Scored:
    """`model` on the rows that were scored. Raises unless `data` has them."""
    known, settings = certificate.provenance, certificate.settings
    if ("loss" in settings) != (loss is not None):
        raise ValueError(
            f"the certificate is for the loss {settings['loss']!r}: pass it as loss=..."
            if loss is None
            else "the certificate is for the error rate, and takes no loss"
        )
    single_output = settings.get("single_output")
    if certificate.method == "holdout":
        found = scoring.score_held_out(
            model,
            data,
            classes=settings.get("classes"),
            single_output=single_output,
            loss=loss,
            by_class=bool(certificate.class_bounds),
            independent_examples=True,
            progress=False,
        )
        _require_data(known, found.findings.digests, ordered=False)
        return found
    examples = gathered(data, True, columns=certificate._behaviour.get("columns", ()))
    _require_data(known, examples.findings.digests, ordered=known["scored_rows"] != "all")
    rows = scored_rows(len(examples.labels), certificate.n, settings["seed"], certificate.method)
    if _marked(rows, len(examples.labels)) != known["scored_rows"]:
        raise ValueError("the rows that were scored are not those that the seed gives")
    tally = Tally(Classes(classes_of(model)), single_output, loss)
    call = scoring.call_for(model, examples.some(16), loss is None)
    with bar("scoring", None, False) as shown:
        return scoring.score(
            model, examples.blocks(rows), call, lambda: examples.findings, tally, shown
        )


def _require_data(known: Mapping[str, Any], digests: Mapping[str, str], ordered: bool) -> None:
    if digests["set"] != known["data"]["set"]:
        raise ValueError(
            f"these are not the {known['examples']:,} examples that were certified: an input or a "
            "label differs, or one is missing or added"
        )
    if ordered and digests["order"] != known["data"]["order"]:
        raise ValueError(
            "these are the certified examples in another order, so other rows are scored"
        )


def difference(certificate: "Certificate", found: scoring.Scored) -> str:
    """How this scoring differs from the certificate's, if it does."""
    count, has_loss = found.count, bool(found.tally.loss)
    risk, stated = count.total / count.n, certificate.empirical_risk
    if count.n != certificate.n or abs(risk - stated) > (1e-5 if has_loss else 1e-12):
        return (
            f"the empirical risk is {risk:.6g} on {count.n:,} examples, and the certificate says "
            f"{stated:.6g} on {certificate.n:,}"
        )
    sums = certificate.provenance["data"].get("sums", found.sums)  # formats 3 and 4 have none
    if not np.allclose(found.sums, sums, rtol=0, atol=1e-5 * count.n**0.5 if has_loss else 1e-2):
        return "it gives other predictions on the examples that were scored"
    if certificate.method == "holdout":
        parts = parts_of(found.tally, len(certificate.class_bounds))
        share = certificate.delta / (1 + len(parts["classes"]))
        bounds = certificate.bound, *certificate.class_bounds.values()
        for bound, part in zip(bounds, [parts, *parts["classes"]], strict=True):
            slack = 1e-8 + has_loss / max(part["n"], 1)  # a loss may round across one level
            if abs(arithmetic.holdout_bound(part, share) - bound) > slack:
                return f"the bound {bound:.6g} is not what these examples give"
    return ""
