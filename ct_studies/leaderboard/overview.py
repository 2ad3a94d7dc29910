"""From the standings to what a reader takes in: a merit for each agent in each part and race.

A *merit* lies between 0, for the zero policy or worse, and 1, for the optimum. Where the optimum
is not known, 1 is the best agent's result.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ct_studies.intervals import Interval, bootstrapped_mean
from ct_studies.leaderboard.standings import Contest, Standing
from ct_studies.leaderboard.suite import OURS, PEERS, Part, Race

CLEAR_LEAD = 0.02  # in merit; a smaller one is not called a win


class Merits(NamedTuple):
    """One agent's, on the problems of a part."""

    by_problem: list[float]
    unfinished: int  # the problems that are left out, as it was too slow for their episodes
    stopped: int  # those where the clock ended its training

    def mean(self) -> Interval | None:
        return bootstrapped_mean(self.by_problem) if self.by_problem else None


Overview = dict[tuple[Part, Race], dict[str, Merits]]


def by_contest(standings: Sequence[Standing]) -> dict[Contest, dict[str, Standing]]:
    """Each agent's standing. Of a peer's two settings it is the one with more seeds."""
    contests: dict[Contest, dict[str, Standing]] = defaultdict(dict)
    for standing in standings:
        agents = contests[standing.contest]
        agents[standing.agent] = max(agents.get(standing.agent, standing), standing, key=rank)
    return contests


def rank(standing: Standing) -> tuple[int, float]:
    """Sorts two settings of one agent. Only the better has gone on to further seeds."""
    results = standing.results()
    return (len(results), float(np.median(results))) if results else (0, 0.0)


def merits(agents: dict[str, Standing]) -> dict[str, float]:
    """The mean over each agent's seeds, in one contest. A refusal or a failure counts as 0."""
    results = {agent: own for agent, standing in agents.items() if (own := standing.results())}
    shares = {agent: 0.0 for agent, standing in agents.items() if not standing.runs}
    if not results:
        return {}
    zero, best = 0.0, 1.0
    if next(iter(agents.values())).contest.part == "gymnasium":
        if len(results) == 1:  # it would be the best, however bad
            return shares
        zero = min((agents[agent].zero_return() for agent in results), key=np.isnan)
        best = max(float(np.median(own)) for own in results.values())
    for agent, own in results.items():
        gains = (np.array(own) - zero) / (best - zero) if best > zero else np.zeros(1)
        shares[agent] = float(gains.clip(0, 1).mean())
    return shares


def overview(standings: Sequence[Standing]) -> Overview:
    found: Overview = defaultdict(dict)
    for contest, agents in by_contest(standings).items():
        shares = merits(agents)
        so_far = found[contest.part, contest.race]
        for agent, standing in agents.items():
            own = so_far.get(agent, Merits([], 0, 0))
            so_far[agent] = Merits(
                [*own.by_problem, shares[agent]] if agent in shares else own.by_problem,
                own.unfinished + standing.is_unfinished,
                own.stopped + standing.is_stopped,
            )
    return found


def headline(found: Overview) -> Iterator[Sequence[object]]:
    yield "agent", *(f"{part}, equal {race}" for part, race in found)
    for agent in dict.fromkeys(agent for own in found.values() for agent in own):
        yield agent, *(_cell(own.get(agent), race) for (_, race), own in found.items())


def returns(standings: Sequence[Standing]) -> list[Sequence[object]]:
    """The median returns on Gymnasium's envs. It is empty if there are none."""
    contests = by_contest([own for own in standings if own.contest.part == "gymnasium"])
    names = list(dict.fromkeys(agent for agents in contests.values() for agent in agents))
    rows: list[Sequence[object]] = [
        (contest.problem, contest.race, *(_return(agents[name]) for name in names))
        for contest, agents in contests.items()
    ]
    return [("env", "equal", *names), *rows] if rows else []


def wins_of_peers(standings: Sequence[Standing]) -> Iterator[str]:
    """A sentence for each contest in which a peer is clearly ahead of all our agents."""
    for contest, agents in by_contest(standings).items():
        shares = merits(agents)
        ours = max((shares[agent] for agent in OURS if agent in shares), default=1.0)
        peer = max(PEERS, key=lambda agent: shares.get(agent, 0.0))
        if shares.get(peer, 0.0) > ours + CLEAR_LEAD:
            yield (
                f"{peer} wins on {contest.problem} for equal {contest.race}: {shares[peer]:.2f}, "
                f"and the best of ours has {ours:.2f}."
            )


def _cell(own: Merits | None, race: Race) -> str:
    if own is None:
        return ""
    count = len(own.by_problem)
    if not count:
        return "too slow" if own.unfinished else "no merit"
    mean = f"{np.mean(own.by_problem):.3f}"
    if race == "time":
        return mean + "*" * (2 * own.stopped > count)
    return f"{mean} on {count} of {count + own.unfinished}" if own.unfinished else mean


def _return(standing: Standing) -> str:
    if (results := standing.results()) is None:
        return "too slow" if standing.is_unfinished else standing.remark.partition(":")[0]
    value = np.median(results)
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"
    return text + " (Zoo)" * (standing.settings == "zoo")
