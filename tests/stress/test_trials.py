"""Random shapes, routings, strides and hostile indices. `--trials` says how many."""

import pytest
import torch
from trials import KINDS, make_trial

BATCH = len(KINDS)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("first", range(0, metafunc.config.getoption("trials"), BATCH))


def error_of(got, want):
    """Relative, over the values that should be numbers. The rest must be NaN."""
    got, numbers = got.detach().cpu().double(), ~want.isnan()
    want = want.double()
    if got.shape != want.shape or not torch.equal(got.isnan(), ~numbers):
        return torch.inf
    return float((got - want)[numbers].norm() / want[numbers].norm().clamp(min=1e-300))


def test_a_trial_agrees_with_fp64_or_is_refused_by_name(first, each_backend, monkeypatch):
    trials, results = {seed: make_trial(seed) for seed in range(first, first + BATCH)}, []
    for name, device in each_backend():
        for seed, (trial, tile, placing) in trials.items():
            monkeypatch.setenv("PRIME_KERNELS_TILE", tile)
            if refusal := trial.refusal or (trial.cpu_refusal if device.type == "cpu" else None):
                with pytest.raises(ValueError, match=refusal):
                    trial.run(placing(device))
            else:
                results.append((seed, name, trial, trial.run(placing(device))))
    wrong = {
        (seed, name, index): error
        for seed, name, trial, got in results
        for index, pair in enumerate(zip(got, trial.want, strict=True))
        if not (error := error_of(*pair)) < trial.limit
    }
    assert len(results) > BATCH / 2 and wrong == {}
