import pytest

from benchmarks import env_suites, peer_search, race_suite


def test_td3_gets_a_fifth_of_the_time_to_reach_the_best_peer(monkeypatch):
    def outcomes(jobs):
        rates = {"ct_td3": 20, "ppo": 5, "sac": 1, "crossq": 2}
        returns = (rates[job.agent] * job.flags["cpu_limit"] + job.flags["seed"] for job in jobs)
        return [[{"undiscounted_return": value}] for value in returns]

    monkeypatch.setattr(race_suite, "on_all_cores", outcomes)
    _, whole, *peers, early = race_suite.race(["Hopper-v5"], 3, with_rivals=True)
    assert whole[2:] == ("300 s", "6002", "6001 6002 6003", "2500", "yes")
    assert len(peers) == 6
    assert early[2:] == ("60 s", "1202", "1201 1202 1203", "1501", "NO")


@pytest.mark.slow
def test_the_search_trains_each_candidate(monkeypatch):
    monkeypatch.setattr(peer_search, "TUNING", {"short": {"horizon": 0.04}})
    _, *rows = peer_search.search(["crossq"])
    assert [row[1] == "none" for row in rows] == [True, False, False]
    assert all(-1 <= float(row[-1]) <= 1.01 for row in rows)


@pytest.mark.slow
def test_the_overhead_is_the_ratio_of_the_two_times(monkeypatch):
    monkeypatch.setattr(env_suites, "FOREIGN_ENVS", ["Pendulum-v1"])
    _, (_, _, bare, ours, added), _ = env_suites.overhead(1)
    assert float(added[:-1]) / 100 == pytest.approx(float(ours) / float(bare) - 1, abs=0.03)
