"""What holds without PyTorch. tests/pytorch has the rest."""

import sys

import pytest

import fusetune as ft


def test_a_module_without_the_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)  # where the extra is installed
    with pytest.raises(ValueError, match=r"needs .*onnxscript.*pip install 'fusetune\[torch\]'"):
        ft.run({"workload": {"op": "graph", "torch": "model.py:build"}, "target": "cpu"})


def test_a_spec_takes_none_of_a_modules_keywords():
    with pytest.raises(TypeError, match="no threads with a spec"):
        ft.run({"workload": {"op": "gemm", "m": 8, "n": 8, "k": 8}}, threads=1)
