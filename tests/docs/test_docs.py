import doctest
import inspect
import re
import subprocess
import sys

import pytest
from scipy.stats import beta

import pacgibbs
from pacgibbs.engine.traits import BUILT_IN
from pacgibbs.sweeps.result import Sweep
from tools.notebooks import ROOT


@pytest.mark.parametrize("name", sorted(set(pacgibbs.__all__) - {"measures"}))
def test_each_public_call_explains_its_arguments_and_has_an_example_that_runs(
    name, tmp_path, monkeypatch, workers_here
):
    public = getattr(pacgibbs, name)
    if isinstance(public, type) and issubclass(public, Exception):
        assert public.__doc__
        return
    if not isinstance(public, type):
        assert unexplained(public) == [] and "Returns:" in public.__doc__
    monkeypatch.chdir(tmp_path)
    names = {each: getattr(pacgibbs, each) for each in pacgibbs.__all__}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def unexplained(function):
    names = inspect.signature(function).parameters.keys() - {"self"}
    return [name for name in names if f"\n    {name}: " not in inspect.getdoc(function)]


@pytest.mark.parametrize("kind", [pacgibbs.Certificate, Sweep])
def test_the_results_explain_their_fields_and_methods(kind):
    for name in (name for name in {*dir(kind), *kind.__annotations__} if name[0] != "_"):
        if name in kind.__annotations__:
            assert f"\n    {name}: " in inspect.getdoc(kind)
        else:
            assert unexplained(getattr(kind, name)) == []


README = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)


def test_the_readme_draws_a_model_and_bounds_it():
    exec(README[0], names := {})
    assert names["error"] < 0.15 < names["bound"] < 0.6


def test_the_manual_names_every_built_in_measure_as_a_function():
    text = (ROOT / "docs" / "library.md").read_text("utf-8")
    assert all(
        f"`{name}`" in text and callable(getattr(pacgibbs.measures, name)) for name in BUILT_IN
    )


def test_the_readmes_certificate_runs(capsys):
    example = README[1]
    exec(example, namespace := {})
    certificate = namespace["certificate"]
    assert certificate.rigorous and certificate.bound < 0.1
    errors = (namespace["model"].predict(namespace["x_test"]) != namespace["y_test"]).sum()
    assert certificate.bound == pytest.approx(beta.ppf(0.95, errors + 1, certificate.n - errors))
    assert "error rate at most" in capsys.readouterr().out


def test_the_certificate_examples_run(capsys):
    text = (ROOT / "docs" / "certificates.md").read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, {})
        said = re.search(r"error rate at most 0\.0|mean loss at most 0\.1", capsys.readouterr().out)
        assert said


def test_a_dozen_networks_are_trained_and_three_measures_ranked():
    text = (ROOT / "docs" / "library.md").read_text("utf-8").partition("## Measures of trained")[2]
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names := {})
    assert len(names["table"]) == 12
    assert (
        names["table"].corr("kendall").generalisation_gap[["norm", "margin", "mine"]].notna().all()
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", ["architecture", "library"])
def test_the_examples_run_as_scripts(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PACGIBBS_CACHE", str(tmp_path))
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    (tmp_path / "example.py").write_text("\n".join(examples))
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    # Short SGLD chains are rightly warned of, and so is a learned measure that loses to a rival.
    unexpected = re.search(
        "(?<!Certificate)Warning(?!: The measure 'mine': It predicts)", done.stderr
    )
    assert done.returncode == 0 and not unexpected, done.stderr
    assert list(tmp_path.rglob("sweep_chain/*.json"))
