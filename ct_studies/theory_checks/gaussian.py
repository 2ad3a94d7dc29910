"""How Gaussian an untrained network is, and the variances that the theorem gives its slopes."""

import math

import numpy as np
import torch
from scipy import stats

import ct_ac_linearized as agent
import ct_theory
from ct_core import Sizes
from ct_studies.theory_checks.findings import Finding, Plan, Rate
from ct_theory.printed import printed_slope_variances, slope_variances
from custom_envs.checks import Array

STATES = (0.1, 1.0, 10.0)  # where a unit is nearly linear, in between, and nearly a sign
STATE, TIME = 1.0, 0.5  # for the slopes
SHEVTSOVA = 0.4748  # the Berry-Esseen constant for identical terms (Shevtsova, 2011)
_UNITS_AT_ONCE = 2**20


def untrained(
    kind: type[agent.Actor | agent.Critic], width: int, count: int, seed: int
) -> agent.TwoLayerNetwork:
    """`count` networks as the agent draws them: one seed's units, dealt out, as that is quicker."""
    wide, network = (kind(agent.Args(width=n), Sizes(1, 1), [seed]) for n in (width * count, width))
    state = {
        name: tensor[0].unflatten(-1, (count, width)).movedim(1, 0)
        for name, tensor in wide.state_dict().items()
    }
    network.set_seeds([state], torch.device("cpu"))
    return network


def sampled_distances(width: int, samples: int) -> list[float]:
    """The Kolmogorov distance of the actor's output from N(0, N(s, s)), at each of `STATES`."""
    count = min(samples, max(_UNITS_AT_ONCE // width, 1))
    x = torch.tensor(STATES).expand(count, -1)[..., None]
    batches = (untrained(agent.Actor, width, count, seed) for seed in range(samples // count))
    outputs = torch.cat([actor.output(x)[..., 0] for actor in batches]).numpy()
    return [
        float(stats.kstest(column / _deviation(state), "norm").statistic)
        for state, column in zip(STATES, outputs.T, strict=True)
    ]


def exact_distance(width: int, state: float) -> float:
    """The same without sampling error, by Gil-Pelaez's inversion of the characteristic function.

    One unit's is E sinc(t tanh(W s)), since C is uniform. It decays too slowly below width 4.
    """
    (nodes,), weights = ct_theory.gaussian_rule(1, 256)
    units = np.tanh(nodes * state) / _deviation(state) / math.sqrt(width)
    t, x = (np.arange(2000) + 0.5) * 0.05, np.linspace(0, 4, 201)
    gap = (np.sinc(np.outer(t, units) / np.pi) @ weights) ** width - np.exp(-(t**2) / 2)
    return float(np.abs(np.sin(np.outer(x, t)) @ (gap / t)).max() * 0.05 / np.pi)


def berry_esseen_constant(state: float) -> float:
    """C = 0.4748 E|X|^3 / sd(X)^3 for a unit X = C tanh(W s), where E|C|^3 = 1/4."""
    (nodes,), weights = ct_theory.gaussian_rule(1)
    return SHEVTSOVA * float(np.tanh(nodes * state) ** 3 @ weights) / 4 / _deviation(state) ** 3


def sampled_slope_variances(samples: int) -> Array:
    """The variances of da/ds, da'/ds, dv/ds and dv'/ds over untrained networks, by autograd."""
    variances = []
    for kind, point in ((agent.Actor, [STATE]), (agent.Critic, [STATE, TIME])):
        x = torch.tensor(point).repeat(samples, 1, 1).requires_grad_()
        (slope,) = torch.autograd.grad(
            untrained(kind, 16, samples, 0)(x).sum(), x, create_graph=True
        )
        (mixed,) = torch.autograd.grad(slope[..., -1].sum(), x)
        variances += [slope[..., 0].var().item(), mixed[..., 0].var().item()]
    return np.array(variances)


def gaussian(plan: Plan) -> Finding:
    finding, samples = Finding(), 4 * plan.max_width
    constant = min(map(berry_esseen_constant, STATES))
    widths = sorted({4, 16, *plan.widths})
    narrow = [1, *(width for width in widths if width <= samples // 256)]
    sampled = {width: max(sampled_distances(width, samples)) for width in narrow}
    exact = {width: max(exact_distance(width, s) for s in STATES) for width in widths}
    finding.tables["kolmogorov_distance"] = [("width", "sampled", "exact", "C / sqrt(n)")] + [
        (n, sampled.get(n), exact.get(n), constant / math.sqrt(n)) for n in (1, *widths)
    ]
    for name, distances in (("sampled", sampled), ("exact", exact)):
        largest = max(distance * math.sqrt(n) for n, distance in distances.items())
        finding.at_most(
            f"Kolmogorov distance, {name}: sqrt(n) x distance", largest, round(constant, 2)
        )

    ((axes,),) = finding.panels("kolmogorov_distance", 1, 1)
    Rate(widths, list(exact.values())).draw(axes, "exact, slope")
    axes.plot(narrow, list(sampled.values()), "s", fillstyle="none", label=f"{samples:,} networks")
    axes.axhline(stats.kstwo.mean(samples), color="C1", linestyle=":", label="their sampling error")
    axes.plot([1, *widths], constant / np.sqrt([1, *widths]), "k--", label=r"$C / \sqrt{n}$")
    axes.set(
        xlabel="width n",
        ylabel="Kolmogorov distance",
        title="An untrained actor: the worst of s = 0.1, 1, 10",
    )
    axes.legend(fontsize=8)

    x = np.array([[STATE, TIME]])
    columns = (
        sampled_slope_variances(samples),
        slope_variances(x)[:, 0],
        printed_slope_variances(x)[:, 0],
    )
    finding.tables["slope_variances"] = [
        ("variance at initialisation", "sampled", "corrected", "printed"),
        *zip(("da/ds", "da'/ds", "dv/ds", "dv'/ds"), *columns, strict=True),
    ]
    return finding


def _deviation(state: float) -> float:
    return math.sqrt(ct_theory.nngp_kernel([[state]], [[state]], 1.0).item())
