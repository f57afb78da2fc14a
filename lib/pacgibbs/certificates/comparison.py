"""Is this the model that was certified? Its weights are compared elsewhere, and the rest here."""

import platform
from collections.abc import Mapping
from typing import Any

from pacgibbs.certificates import behaviour, held, old_formats
from pacgibbs.intake.copying import contents

_OTHER_OUTPUTS = "it gives other outputs on the certificate's probe inputs"


def difference(
    known: behaviour.Behaviour, provenance: Mapping[str, Any], copied: Any, own: Any
) -> tuple[str, list[str]]:
    """How `own`, of which `copied` is a copy, differs if it does; and what was not compared."""
    if "held" not in known:
        return _before_format_4(known, provenance, copied, own), []
    unrun = held.holdings_of(copied)
    found = behaviour.responses_for(known, copied)
    if not behaviour.responds_alike(known, found, own):
        return _OTHER_OUTPUTS, []
    secret = behaviour.secret_of(known, found)
    return held.compare(known["held"], unrun, held.holdings_of(copied), secret)


def _before_format_4(
    known: behaviour.Behaviour, provenance: Mapping[str, Any], copied: Any, own: Any
) -> str:
    if not known:
        return ""
    has_digest = "digests" not in known or old_formats.contents_hash(copied) in known["digests"]
    if "responses" in known:
        alike = old_formats.responds_alike(known, copied)
    else:
        found = behaviour.responses_for(known, copied)
        alike = behaviour.responds_alike(known, found, own if provenance else copied)
    if not alike:
        return _OTHER_OUTPUTS
    if has_digest and known.get("parameters") in (None, old_formats.parameters_hash(own)):
        return ""
    seen: dict[int, Any] = {}
    list(contents(copied, seen))
    has_estimator = any(hasattr(each, "predict") for each in seen.values())
    python = provenance.get("python", "").rpartition(".")[0]
    if python == platform.python_version().rpartition(".")[0] and not has_estimator:
        return "it holds other values, or other code"
    raise held.IncomparableError(
        "the model cannot be compared with this certificate. It gives the same outputs on the "
        "probes, but its digest differs, and before format 4 another version of Python or of its "
        "library does that too. Open it with the versions that made it, or certify the model again."
    )
