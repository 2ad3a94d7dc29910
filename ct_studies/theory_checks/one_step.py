"""The one-step law, corrected and as printed, against real networks."""

import math
from typing import Any

import numpy as np
from scipy.stats import gmean

from ct_ac_linearized import Args
from ct_studies.theory_checks.findings import Finding, Plan, Rate, relative_error
from ct_studies.theory_checks.real_step import RealStep
from ct_theory import MISPRINTS, Moments, PrintedOneStepLaw
from custom_envs.checks import Array

ENV_IDS = ("LQRd-v1", "ModulatedGain-v0")
STAGES = {"untrained": 0, "trained": 20}  # gradient times; 20 ends a default run
NAMES = ("Ds", "Da", "Da'", "Dv", "Dv'")
LABELS = (r"$\Delta s$", r"$\Delta a$", r"$\Delta a'$", r"$\Delta v$", r"$\Delta v'$")
FRESH_NOISE_MISPRINTS = ("variances", "feedback")
MONTE_CARLO_EPISODES = 4000


def real_steps(env_id: str, width: int, stage: str, plan: Plan) -> list[RealStep]:
    rate = plan.step / math.sqrt(width)
    args = Args(
        env_id=env_id, integrator="euler", width=width, num_seeds=plan.num_seeds, learning_rate=rate
    )
    return RealStep.after_training(args, STAGES[stage])


def same_noise_errors(step: RealStep, **options: Any) -> Array:
    """The five relative errors of the law, or of the printed one if `misprints` are given."""
    law = step.law(PrintedOneStepLaw, **options) if "misprints" in options else step.law(**options)
    return relative_error(law.same_noise(), step.same_noise)


def fresh_noise_errors(predicted: Moments, sampled: Moments) -> Array:
    """The relative errors of the five means and of the five standard deviations, as (2, 5)."""
    means, deviations = zip(
        *((m.mean, np.sqrt(m.variance)) for m in (predicted, sampled)), strict=True
    )
    return np.array([relative_error(*means), relative_error(*deviations)])


def same_noise(plan: Plan) -> Finding:
    finding, widest = error_against_width(plan, "trained")
    _along_an_episode(finding, widest)
    _each_misprint(finding, widest)
    return finding


def error_against_width(plan: Plan, stage: str) -> tuple[Finding, dict[str, list[RealStep]]]:
    """Also returns each env's widest networks."""
    finding, widest = Finding(), {}
    points = finding.series["error_against_width"] = [
        ("env", "networks", "variable", "width", "corrected law", "printed law")
    ]
    header = (
        "env",
        "networks",
        "variable",
        "slope",
        "error at the last width",
        "worst seed",
        "printed law",
    )
    rows = finding.tables["same_noise"] = [header]
    (panels,) = finding.panels("error_against_width", 1, 2, sharey=True)
    for env_id, axes in zip(ENV_IDS, panels, strict=True):
        errors = []
        for width in plan.widths:
            widest[env_id] = steps = real_steps(env_id, width, stage, plan)
            errors.append(
                [(same_noise_errors(s), same_noise_errors(s, misprints=MISPRINTS)) for s in steps]
            )
        rates, printed = (
            [Rate(plan.widths, by_seed) for by_seed in of_law]
            for of_law in np.transpose(errors, (2, 3, 1, 0))  # law, variable, seed, width
        )
        for name, label, rate, wrong in zip(NAMES, LABELS, rates, printed, strict=True):
            figures = rate.typical[-1], rate.worst[-1], wrong.typical[-1]
            rows.append((env_id, stage, name, rate, *figures))
            by_width = zip(plan.widths, rate.typical, wrong.typical, strict=True)
            points += [(env_id, stage, name, *point) for point in by_width]
            rate.draw(axes, label)
            axes.plot(plan.widths, wrong.typical, ":", color=axes.lines[-1].get_color())
        axes.set(title=f"{env_id}, {stage}", xlabel="width n", ylabel="relative error")
        axes.legend(fontsize=7, title="slope", title_fontsize=7, loc="lower left")
        axes.label_outer()
        case = f"same noise, {env_id}, {stage}"
        finding.between(f"{case}: slopes", [rate.slope for rate in rates], -0.65, -0.35)
        last = max(rate.typical[-1] for rate in rates)
        finding.at_most(f"{case}: last errors", last, plan.bound(0.02))
    panels[0].set_ylim(bottom=panels[0].get_ylim()[0] / 10)  # room for the legends
    panels[0].figure.set_label(
        "The error of the corrected law (solid) and the printed one (dotted)."
    )
    return finding, widest


def _along_an_episode(finding: Finding, widest: dict[str, list[RealStep]]) -> None:
    panels = finding.panels("along_an_episode", 2, 5, sharex=True)
    for (env_id, (step, *_)), row in zip(widest.items(), panels, strict=True):
        curves = step.same_noise, step.law().same_noise(), step.law(PrintedOneStepLaw).same_noise()
        for axes, label, real, law, printed in zip(row, LABELS, *curves, strict=True):
            axes.plot(step.episode.times, real, "o", markersize=3, color="0.2", label="real")
            axes.plot(step.episode.times, law, label="corrected")
            low, high = axes.get_ylim()  # the printed law may leave the picture
            axes.plot(step.episode.times, printed, ":", label="as printed")
            axes.set(title=label, ylim=(low - (high - low) / 2, high + (high - low) / 2))
            axes.ticklabel_format(axis="y", scilimits=(-2, 3))
        row[0].set_ylabel(env_id)
    for axes in panels[-1]:
        axes.set_xlabel("time")
    panels[0, 0].legend()
    panels[0, 0].figure.set_label(f"One step of a trained network of width {step.args.width}.")


def _each_misprint(finding: Finding, widest: dict[str, list[RealStep]]) -> None:
    """The variable that each misprint harms most, in the widest trained networks."""
    rows = finding.tables["misprints"] = [("misprint alone", *widest)]
    cases = {
        "none": (),
        **{name: (name,) for name in MISPRINTS if name not in FRESH_NOISE_MISPRINTS},
    }
    for name, misprints in cases.items():
        cells = []
        for steps in widest.values():
            errors = gmean([same_noise_errors(step, misprints=misprints) for step in steps])
            cells.append(f"{errors.max():.2g} in {NAMES[errors.argmax()]}")
        rows.append((MISPRINTS.get(name, name), *cells))


def own_kernel(plan: Plan) -> Finding:
    finding, etas = Finding(), 2.0 ** np.arange(-12, -5)
    rows = finding.tables["own_kernel"] = [("env", *NAMES)]
    (panels,) = finding.panels("error_against_eta", 1, 2)
    for env_id, axes in zip(ENV_IDS, panels, strict=True):
        steps = real_steps(env_id, min(1024, plan.max_width), "trained", plan)
        errors = [[absolute_errors(step.with_rate(eta)) for eta in etas] for step in steps]
        rates = [Rate(etas, by_seed) for by_seed in np.transpose(errors, (2, 0, 1))]
        for label, rate in zip(LABELS, rates, strict=True):
            rate.draw(axes, label)
        axes.set(title=f"{env_id}, own kernel", xlabel=r"$\eta$", ylabel="absolute error")
        axes.legend(fontsize=7, title="slope", title_fontsize=7)
        rows.append((env_id, *rates))
        finding.between(
            f"own kernel, {env_id}: slopes in eta", [r.slope for r in rates], 1.95, 2.05
        )
    return finding


def absolute_errors(step: RealStep) -> Array:
    """The five root-mean-square errors of the law with the networks' own kernels."""
    errors = np.subtract(step.law(kernel="own").same_noise(), step.same_noise)
    return np.asarray(np.sqrt((errors**2).mean(axis=1)))


def fresh_noise(plan: Plan) -> Finding:
    finding = Finding()
    header = (
        "env",
        "law",
        "mean of Ds",
        "worst seed",
        "sd of Ds",
        "worst seed",
        "mean of Da'",
        "sd of Da",
    )
    rows = finding.tables["fresh_noise"] = [header]
    (panels,) = finding.panels("fresh_noise", 1, 2)
    for env_id, axes in zip(ENV_IDS, panels, strict=True):
        steps = real_steps(env_id, min(4096, plan.max_width), "trained", plan)
        samples = [step.fresh_noise(MONTE_CARLO_EPISODES) for step in steps]
        predictions = {
            "corrected": [step.law().fresh_noise() for step in steps],
            "corrected, linearized": [step.law().fresh_noise_linearized() for step in steps],
            "as printed": [step.law(PrintedOneStepLaw).fresh_noise() for step in steps],
        }
        for name in FRESH_NOISE_MISPRINTS:
            laws = (step.law(PrintedOneStepLaw, misprints=[name]) for step in steps)
            predictions[MISPRINTS[name]] = [law.fresh_noise() for law in laws]
        for name, predicted in predictions.items():
            errors = np.array(list(map(fresh_noise_errors, predicted, samples)))
            (means, deviations), worst = gmean(errors), errors.max(axis=0)[:, 0]
            rows.append(
                (env_id, name, means[0], worst[0], deviations[0], worst[1], means[2], deviations[1])
            )
            if name == "corrected":
                finding.at_most(
                    f"fresh noise, {env_id}: mean and sd of Ds, any seed", max(worst), 0.1
                )

        times = steps[0].episode.times
        mean, deviation = samples[0].mean.state, np.sqrt(samples[0].variance.state)
        axes.fill_between(times, mean - deviation, mean + deviation, color="0.85")
        axes.plot(times, mean, "o", markersize=2.5, color="0.2", label="Monte Carlo")
        for name, style in (("corrected", "C0-"), ("as printed", "C1:")):
            mean, deviation = (
                predictions[name][0].mean.state,
                predictions[name][0].variance.state ** 0.5,
            )
            axes.plot(times, mean, style, label=name)
            axes.plot(times, mean - deviation, style, times, mean + deviation, style, linewidth=0.7)
        axes.set(title=env_id, xlabel="time", ylabel=r"$\Delta s$: mean $\pm$ sd")
    panels[0].legend(fontsize=8)
    return finding
