"""The problems, and what each agent may spend on them. Any change to either needs a new VERSION."""

VERSION = 2

CPU_SECONDS = 30.0  # for each seed
SEEDS = 5
SCORE_EPISODES = 64
AGENTS = (
    "ct_ac_martingale",
    "ct_q_learning",
    "ct_ac_model_based",
    "ct_ac_linearized",
    "ppo",
    "sac",
)

# The episodes that an agent may play, by the names in `ct_studies.problems`.
EPISODES = {
    "paper": 2400,
    "d=8": 4800,
    "double-integrator": 4800,
    "ConstantDrift-v0": 2400,
    "ModulatedGain-v0": 2400,
    "DoubleWell-v0": 9600,
    "ConverseHJB-v0": 9600,
    "StochasticPendulum-v0": 9600,
    "CartPoleSwingUp-v0": 9600,
    "Merton-v0": 19200,
    "RadialHJB-v0": 9600,
    "MixedCopies-v0": 9600,
}
OTHER_EPISODES = {  # not in the suite, but they can be named
    "d=32": 25600,
    "dt=0.002": 2400,
    "CSTR-v0": 9600,
    "QuadrupleTank-v0": 9600,
    "PlanarQuadrotor-v0": 9600,
    "OptimalExecution-v0": 2400,
    "Tracking-v0": 9600,
    "RandomSystem-v0": 9600,
}
PLANT_EPISODES = 19200
MODEL_EPISODES = 10

QUICK_PROBLEMS = ("paper", "DoubleWell-v0", "Merton-v0")
QUICK_CPU_SECONDS = 8.0
QUICK_SEEDS = 3


def budget(agent: str, problem: str) -> dict[str, int]:
    """Algorithm 1 keeps its default, as it gets worse if it trains on. A model needs few."""
    if agent in ("ct_ac_linearized", "ct_ac_infinite_width"):
        return {}
    if agent == "ct_ac_model_based":
        return {"episodes": MODEL_EPISODES}
    return {"episodes": (EPISODES | OTHER_EPISODES).get(problem, PLANT_EPISODES)}
