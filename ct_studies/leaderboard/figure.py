"""The leaderboard's figure: each agent's merit in each part, for equal time and equal episodes."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ct_studies.leaderboard.overview import Merits, Overview
from ct_studies.leaderboard.suite import OURS, PEERS

ROW_HEIGHT = 0.24  # inches for each agent
PARTS = {"family": "Our envs", "unseen": "Unseen random systems", "gymnasium": "Gymnasium's envs"}
RACES = {"time": "equal CPU time", "episodes": "equal episodes"}


def draw(found: Overview) -> Figure:
    """A large dot is the mean, with its 95% interval. A small one is a problem."""
    heights = {part: len(agents) + 1 for (part, _), agents in found.items()}
    races = list(dict.fromkeys(race for _, race in found))
    size = 9, ROW_HEIGHT * sum(heights.values()) + 0.4 * len(heights) + 0.7
    figure = Figure(size, dpi=130, layout="constrained")
    grid = figure.subplots(
        len(heights), len(races), squeeze=False, height_ratios=[*heights.values()], sharex=True
    )
    for (part, race), agents in found.items():
        axes = grid[list(heights).index(part), races.index(race)]
        axes.set_title(f"{PARTS[part]}, {RACES[race]}", fontsize=10)
        _panel(axes, agents)
    figure.supxlabel(
        "merit: 0 is the zero policy, and 1 the optimum or the best agent", fontsize=10
    )
    figure.set_label(
        "A large dot is an agent's mean merit, with its 95% interval over the problems. A small "
        "dot is one problem. Our agents are blue, and their peers orange."
    )
    return figure


def _panel(axes: Axes, agents: dict[str, Merits]) -> None:
    for row, (agent, merits) in enumerate(agents.items()):
        colour = "C0" if agent in OURS else "C1" if agent in PEERS else "C2"
        problems = merits.by_problem
        axes.scatter(problems, [row] * len(problems), s=9, color=colour, alpha=0.35, linewidths=0)
        if (mean := merits.mean()) is not None:
            axes.plot([mean.low, mean.high], [row, row], color=colour, linewidth=2)
            axes.plot(mean.centre, row, "o", color=colour, markeredgecolor="white")
    axes.set_yticks(range(len(agents)), list(agents), fontsize=9, parse_math=False)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(agents) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.25)
