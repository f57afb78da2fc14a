"""Models that were pickled with release 0.2.0 look for their class here."""

from pacgibbs.intake.fresh import Standardised

__all__ = ["Standardised"]
