"""The pieces from which notebooks build their grids."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from pacgibbs.data import Data
from pacgibbs.engine.traits import by_name
from pacgibbs.experiments.audit_runs import CertificateRun
from pacgibbs.experiments.feature_family import PREPARED
from pacgibbs.experiments.own_measures import OwnMeasure
from pacgibbs.experiments.profiles import Profile
from pacgibbs.experiments.rivals import RivalsRun
from pacgibbs.experiments.runs import ChainRun, PredictorRun, SgdRun
from pacgibbs.intake.digest import name_of


def chains(
    profile: Profile, protocol: str, alpha_indices: Iterable[float], **settings: Any
) -> list[ChainRun]:
    """A chain for each data set, seed and α = m^(1/2 + index/8).

    `settings` are ChainRun's, except that `measure` may also be a function of your own.
    """
    if callable(measure := by_name(settings.get("measure"))):
        settings["measure"] = OwnMeasure.of(name_of(measure), measure)
    elif measure:
        settings["measure"] = measure
    return [
        _chain(profile, protocol, data, seed, index, **settings)
        for seed, data, index in product(profile.seeds, profile.data, alpha_indices)
    ]


def predictors(profile: Profile, protocol: str) -> list[PredictorRun]:
    """A predictor for each zoo, data set and hyperparameter setting."""
    axes = (
        profile.zoo_sizes,
        profile.data,
        profile.batch_sizes,
        profile.val_ratios,
        profile.learning_rates,
    )
    return [
        PredictorRun(
            data=data,
            protocol=protocol,
            zoo_size=zoo_size,
            zoo_iterations=profile.zoo_iterations,
            held_out_size=profile.held_out_trainings,
            width=profile.predictor_width,
            epochs=profile.predictor_epochs,
            batch_size=batch_size,
            val_ratio=val_ratio,
            lr=lr,
        )
        for zoo_size, data, batch_size, val_ratio, lr in product(*axes)
    ]


def for_figures(profile: Profile, protocol: str) -> tuple[list[PredictorRun], list[ChainRun]]:
    """The predictors behind Figures 4 and 8 to 11, and their chains.

    Under `released` they follow two quirks of the authors' code: its early stopping, and its two
    passes where one is asked for. Zoos smaller than `faithful_zoo_sizes` go without them.
    """
    plain, faithful = predictors(profile, protocol), []
    if protocol == "released":
        sizes = profile.faithful_zoo_sizes
        plain = [each for each in plain if each.zoo_size < min(sizes)]
        larger = predictors(replace(profile, zoo_sizes=sizes), protocol)
        faithful = [replace(each, stopping="mismatched") for each in larger]
    return plain + faithful, [
        run
        for each in plain + faithful
        for run in variants(profile, protocol, each, 2 if each.stopping else None)
    ]


def first_predictor(profile: Profile, protocol: str, data: Data) -> PredictorRun:
    """The smallest zoo's first setting, which is fixed before any result is seen."""
    return next(each for each in predictors(profile, protocol) if each.data == data)


def _first_settings(profile: Profile, protocol: str, **changes: Any) -> list[PredictorRun]:
    """The first batch size and validation share, with each learning rate."""
    first = replace(profile, batch_sizes=profile.batch_sizes[:1], val_ratios=profile.val_ratios[:1])
    return predictors(replace(first, **changes), protocol)


def learning_curve(profile: Profile, protocol: str) -> list[RivalsRun]:
    return [
        RivalsRun(data=each.data, predictor=replace(each, stopping=stopping))
        for each in _first_settings(profile, protocol, zoo_sizes=profile.curve_zoo_sizes)
        for stopping in (None, "mismatched")
    ]


def pretrained(profile: Profile) -> list[RivalsRun]:
    """The narrow predictors of the whole zoo, from which `Neural.pretrained` comes."""
    narrow = {"zoo_sizes": profile.zoo_sizes[-1:], "predictor_width": profile.pretrained_width}
    return [
        RivalsRun(data=each.data, predictor=each)
        for each in _first_settings(profile, "released", **narrow)
    ]


def variants(
    profile: Profile,
    protocol: str,
    measure: str | OwnMeasure | PredictorRun,
    least_epochs: int | None = None,
) -> list[ChainRun]:
    """Section 4.4's plain and D chains at α = m, for a named measure or a predictor.

    `least_epochs` is that of their h_SGD.
    """
    predictor = measure if isinstance(measure, PredictorRun) else None
    epochs: dict[str, Any] = {"most_epochs": profile.epochs, "least_epochs": least_epochs}
    return [
        _chain(
            profile,
            protocol,
            data,
            seed,
            4,
            measure="neural" if predictor else measure,
            predictor=predictor,
            variant=variant,
            sgd=SgdRun(data=data, protocol=protocol, seed=seed, **epochs),
        )
        for seed, data, variant in product(profile.seeds, profile.data, ("plain", "D"))
        if not predictor or predictor.data == data
    ]


def _chain(
    profile: Profile, protocol: str, data: Data, seed: int, index: float, **settings: Any
) -> ChainRun:
    if isinstance(settings.get("measure"), OwnMeasure):
        settings |= {"measure": "custom", "custom": settings["measure"]}
    run = ChainRun(
        data=data, protocol=protocol, seed=seed, epochs=profile.epochs, alpha=1, **settings
    )
    return replace(run, alpha=run.m ** (1 / 2 + index / 8))


def certificates(
    profile: Profile, certifier: str, sizes: Iterable[int], **settings: Any
) -> list[CertificateRun]:
    """A certificate for each seed, data set and number of examples, where 0 stands for all."""
    usual: dict[str, Any] = {"epochs": profile.epochs, "least_steps": profile.audit_least_steps}
    return [
        CertificateRun(
            data=replace(data, examples=size or data.examples),
            certifier=certifier,
            seed=seed,
            **usual | settings,
        )
        for seed, data, size in product(profile.audit_seeds, profile.data, sizes)
    ]


# Each measure's rough size on a trained network, so that a strength means the same for all.
MEASURE_SIZES = {"dist_fro": 10, "dist_l2": 10, "par_norm": 100, "path_norm": 1e4, "sum_fro": 100}
MEASURE_SIZES |= {"margin": 0.1, "neural": 0.01}


def with_measures(profile: Profile) -> list[CertificateRun]:
    """Annealed certificates for ν ∝ risk + weight × measure, where weight × size is a strength."""
    first = {data: first_predictor(profile, "released", data) for data in profile.data}
    return [
        replace(run, predictor=first[run.data]) if name == "neural" else run
        for name, strength in product(profile.annealed_measures, profile.annealed_strengths)
        for run in with_no_prior_data(profile, measure=name, weight=strength / MEASURE_SIZES[name])
    ]


def with_no_prior_data(
    profile: Profile, length: float = 1, size: int = 0, seeds: range | None = None, **settings: Any
) -> list[CertificateRun]:
    """An annealed certificate for each data set and seed, of `length` times the usual steps."""
    steps = round(length * profile.annealed_steps)
    usual: dict[str, Any] = {"certifier": "annealed", "steps": steps}
    return [
        CertificateRun(
            data=replace(data, examples=size or data.examples),
            seed=seed,
            epochs=10,  # a field of the kind, which these certifiers do not read
            prior_ratio=0,
            **usual | settings,
        )
        for seed, data in product(seeds or profile.audit_seeds, profile.data)
    ]


def with_prepared_images(profile: Profile) -> list[CertificateRun]:
    """Annealed certificates for the scattering features, after each data set's own fixed step."""
    runs = []
    for data in profile.data:
        preparation, length = PREPARED[data.name]
        settings: dict[str, Any] = {"network": "scattering", "preparation": preparation}
        own = replace(profile, data=(data,))
        runs += with_no_prior_data(own, length, seeds=profile.seeds, **settings)
    return runs
