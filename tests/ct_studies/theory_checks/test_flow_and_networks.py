"""The checks of the flow and of deep networks, at sizes that take a moment."""

import numpy as np
import pytest

from ct_studies.theory_checks import band, flow, networks
from ct_studies.theory_checks.findings import Plan, Rate

COARSE = {"dt": 0.1, "integrator": "euler"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        flow.Case("ct_ac_linearized", COARSE, 2, 0.02, 6, 2048),
        flow.Case("ct_ac_gradient", {"env_id": "ModulatedGain-v0", **COARSE}, 2, 0.02, 6, 2048),
    ],
    ids=lambda case: case.agent,
)
def test_a_wide_network_follows_its_flow(case):
    (run,) = flow.comparisons(case, 4096, 1)
    assert run.returns[-1] > 0.85 * run.returns[0]
    assert run.gap < case.bound
    assert run.law_distances.max() < 0.1


@pytest.mark.parametrize("activation", networks.ACTIVATIONS)
@pytest.mark.parametrize("depth", networks.DEPTHS)
def test_a_networks_own_kernel_tends_to_the_limits(activation, depth):
    errors = [networks.kernel_errors(activation, depth, width, 8) for width in (16, 256)]
    rate = Rate([16, 256], np.transpose(errors))
    assert rate.slope == pytest.approx(-0.5, abs=0.25)
    assert rate.typical[-1] < 0.25


@pytest.mark.slow
def test_only_a_wide_ntk_network_keeps_its_kernel(monkeypatch):
    monkeypatch.setattr(networks, "LAZY_FLAGS", networks.LAZY_FLAGS | COARSE | {"episodes": 160})
    ratios = {}
    for scaling in ("ntk", "mean-field"):
        narrow, wide = (networks.real_runs(scaling, n, 3)[0].mean() for n in (32, 512))
        ratios[scaling] = wide / narrow
    assert ratios["ntk"] < 0.3
    assert ratios["mean-field"] > 0.6


@pytest.mark.slow
def test_each_check_gives_claims_and_a_figure(monkeypatch):
    def shrunk(case):
        flags = case.flags | COARSE
        return case._replace(flags=flags, gradient_time=0.5, snapshots=2, episodes=32)

    monkeypatch.setattr(Plan, "widths", [16, 64])
    monkeypatch.setattr(flow, "WIDTHS", (16, 64))
    monkeypatch.setattr(flow, "CASES", {name: shrunk(case) for name, case in flow.CASES.items()})
    monkeypatch.setattr(flow, "DEEP", shrunk(flow.DEEP))
    monkeypatch.setattr(networks, "KERNEL_WIDTHS", (4, 8))
    monkeypatch.setattr(band, "WIDTH", 64)
    monkeypatch.setattr(band, "MOMENTS", (0, 1))
    cases = {name: (shrunk(case), 0.5) for name, (case, _) in band.CASES.items()}
    monkeypatch.setattr(band, "CASES", cases)
    for check in (flow.flow, flow.deep_flow, band.band, networks.deep_kernels, networks.lazy):
        finding = check(Plan(num_seeds=2, curve_seeds=4))
        assert list(finding.figures) == [check.__name__]
        assert np.isfinite([float(claim.measured.split()[0]) for claim in finding.claims]).all()
