"""Each benchmark at a tiny size, in this process. What they time is not judged here."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import aipr_jax
from aipr_jax.cli import main, spray


@pytest.fixture
def benchmark(monkeypatch):
    """Imports one, with a harness that starts no processes and repeats nothing."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    harness = importlib.import_module("harness")
    timed = harness.timed

    def run_command(arguments, _cache):
        return harness.Usage(timed(lambda: main([str(word) for word in arguments]))[0], 0.0)

    def load(name):
        module = importlib.import_module(name)
        quick = {"in_new_process": lambda f, *a: f(*a), "run_command": run_command, "timed": lambda f, _=1: timed(f)}
        for function in quick.keys() & vars(module):
            monkeypatch.setattr(module, function, quick[function])
        return module

    return load


@pytest.fixture
def tiny_classifier(monkeypatch, tiny_weights):
    monkeypatch.setitem(spray.PRESETS, "features", replace(spray.PRESETS["features"], weights=tiny_weights, size=64))


def table(module, *only):
    header, *rows = module.rows(SimpleNamespace(sizes=["small"], only=only))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_methods(benchmark, monkeypatch):
    module = benchmark("methods")
    monkeypatch.setattr(module, "PEERS", {"sf-mart": ""})
    (row,) = table(module, "sf-mart")
    assert float(row["Q"]) > 0.7


@pytest.mark.long
def test_network(benchmark, monkeypatch):
    monkeypatch.setattr(module := benchmark("network"), "SHAPE", (6, 8, 10))
    rows = table(module)
    assert len(rows) > 1 and all(float(row["Largest difference"]) < 1e-3 for row in rows)


@pytest.mark.long
def test_velocity(benchmark, monkeypatch):
    monkeypatch.setitem((module := benchmark("velocity")).SHAPES, "small", (48, 96, 128))
    rows = table(module)
    assert len(rows) >= 4 and all(row["Error"] < 1 for row in rows)


@pytest.mark.long
def test_commands(benchmark):
    commands = "calibrate", "init", "check", "selfcal", "reconstruct", "velocity", "report"
    assert [row["Command"] for row in table(benchmark("commands"), *commands)] == [f"`{own}`" for own in commands]


@pytest.mark.long
def test_spray(benchmark, monkeypatch, tiny_classifier):
    monkeypatch.setattr(module := benchmark("spray"), "MEASURED", 8)
    write = aipr_jax.write_sprays
    monkeypatch.setattr(aipr_jax, "write_sprays", lambda folder: write(folder, recordings=9, frames=8))
    monkeypatch.setattr(module, "_peer", lambda *_: 1.0)  # it would download ResNet50
    assert [row["Images"] for row in table(module)] == [72, 72, 72, 12, "8", "72"]


@pytest.mark.long
def test_spray_training(benchmark, monkeypatch, tiny_classifier, tmp_path, capsys):
    peer = SimpleNamespace(fine_tune=lambda *_: [(1.0, 0.5, 0.7), (2.0, 0.6, 0.8)])  # seconds, loss and accuracy
    monkeypatch.setitem(sys.modules, "peers", SimpleNamespace(torch_resnet=peer))
    labels = aipr_jax.write_sprays(tmp_path / "images", recordings=9, frames=8)
    benchmark("spray_training").compare_training(SimpleNamespace(data=labels, images=72, epochs=2), tmp_path)
    printed = capsys.readouterr().out
    assert "best validation loss came after 1 s" in printed and "best validation accuracy came after 2 s" in printed


@pytest.mark.long
def test_tracking(benchmark, monkeypatch):
    monkeypatch.setitem((module := benchmark("tracking")).FRAMES, "small", (5,))
    monkeypatch.setitem(sys.modules, "pyopenlpt", None)  # the peer would silence this process
    (row,) = table(module)
    assert float(row["Found, %"]) > 85 and float(row["Ghosts, %"]) < 0.5
