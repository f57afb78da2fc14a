"""The site's API reference. Its text is the docstrings'."""

import pacgibbs

# For each section: its page of the manual, and its names. The bounds take whatever is left.
_SECTIONS = {
    "Certificates": (
        "certificates",
        "certify_holdout certify_gaussian certify_annealed certify_gibbs Certificate PaperNetwork "
        "CertificateWarning SamplingError",
    ),
    "The method": ("library", "sgld hypothesis_of"),
    "Measures": ("library", "evaluate sweep sweeps.result.Sweep Neural learn_measure"),
}
_OWN_PAGES = {"certify_annealed": "annealing"}


def reference() -> str:
    placed = " ".join(names for _, names in _SECTIONS.values()).split()
    rest = sorted(set(pacgibbs.__all__) - {*placed, "measures"}, key=str.lower)
    lines = ["API reference", "=============", ""]
    lines += ["Each name is imported from `pacgibbs`. The bounds take numbers or arrays."]
    lines += ["The built-in measures are in `pacgibbs.measures`: see :doc:`docs/library`.", ""]
    for title, (page, names) in (_SECTIONS | {"Bounds": ("library", " ".join(rest))}).items():
        lines += [title, "-" * len(title), ""]
        for name in names.split():
            lines += _directive(name)
            lines += ["", f"   In the manual: :doc:`docs/{_OWN_PAGES.get(name, page)}`.", ""]
    return "\n".join(lines)


def _directive(name: str) -> list[str]:
    if name.islower():
        return [f".. autofunction:: pacgibbs.{name}"]
    # Users are given these and do not build them, so the constructors stay out.
    return [f".. autoclass:: pacgibbs.{name}()", "   :members:"]
