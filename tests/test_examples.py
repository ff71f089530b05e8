"""The scripts of examples/, each run as a user's own train.py, and the docstrings' examples."""

import doctest
import os
import shutil
import subprocess
import sys
from operator import attrgetter

import pytest
import torch

import shardmill
import shardmill.stream
from tests.commands import ROOT
from tests.loader.frameworks.helpers import forget_accelerate
from tests.marks import soak
from tests.test_docs import playground  # noqa: F401

pytestmark = pytest.mark.slow

PRINTS = {
    "text_to_model.py": "\nThe return value",
    "custom_model.py": "the resumed run has the losses of the unbroken one",
    "filter_dataset.py": "the first, from <source>",
}


@pytest.mark.parametrize("length", ["shortened", soak("whole")])
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_script_runs(script, length, tmp_path):
    code = script.read_text()
    if length == "shortened":
        code = code.replace("steps=40,", "steps=4,")
    (tmp_path / "train.py").write_text(code)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "train.py"]
    ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert PRINTS[script.name] in ended.stdout


@pytest.mark.usefixtures("inline_studies")
def test_each_public_call_has_an_example_that_runs(playground, tmp_path, monkeypatch, request):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(playground, tmp_path / "docstrings"))
    names = {"shardmill": shardmill, "torch": torch}
    request.addfinalizer(forget_accelerate)
    others = {"stream", "stream.read", "TransformersTrainer"}
    for name in {*shardmill.__all__, *others} - {"ShardmillError"}:
        found = doctest.DocTestFinder().find(attrgetter(name)(shardmill), name, extraglobs=names)
        results = [doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test) for test in found]
        assert sum(each.attempted for each in results), f"{name} has no example"
        assert not sum(each.failed for each in results), name
