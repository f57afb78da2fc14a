"""The manual's page on fine-tuned models, on a real one."""

import json
import re
import subprocess
import sys

import pytest

from tools.notebooks import ROOT

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAGE = (ROOT / "docs" / "fine-tuning.md").read_text("utf-8")
EXAMPLES, TUNING, REVIEW, PRIOR = re.findall(r"```python\n(.*?)```", PAGE, re.S)
AFTER_TUNING = """
model.eval()
errors = (model(**held_out[0]).logits.argmax(1) != held_out[1]).sum().item()
assert certificate.rigorous and certificate.settings["errors"] == errors < 30
assert certificate.covers(model)
trained = [each for each in model.parameters() if each.requires_grad]
Path("norm").write_text(str(sum(each.square().sum().item() for each in trained)))
"""
AFTER_REVIEW = """
import pytest
from pacgibbs import CertificateWarning

assert table.par_norm[0] == pytest.approx(float(Path("norm").read_text()), rel=1e-4)
merged, path = model.base_model.model, Path("certificate.json")
with pytest.warns(CertificateWarning, match="cannot be told"):
    assert not Certificate.from_json(path, merged).rigorous
assert Certificate.from_json(path, merged, held_out).rigorous
untuned = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
assert not certificate.covers(untuned, held_out)
"""


@pytest.mark.slow
def test_a_model_is_tuned_certified_saved_and_verified_in_another_process(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"this machine cannot reach {MODEL}: {error}")
    ending = "assert certificate.rigorous and certificate.bound < 0.2"
    for parts in (EXAMPLES, TUNING, AFTER_TUNING), (EXAMPLES, REVIEW, AFTER_REVIEW, PRIOR, ending):
        (tmp_path / "program.py").write_text("\n".join(parts))
        command = [sys.executable, "program.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "CertificateWarning" not in done.stderr, done.stderr
    stored = (tmp_path / "certificate.json").read_text()
    assert len(stored) < 10**6 and json.loads(stored)["behaviour"]["operations"]
