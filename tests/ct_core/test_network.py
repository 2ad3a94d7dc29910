import torch

from ct_ac_linearized import Actor, Args
from ct_core import Sizes
from ct_core.nets import network


def test_chunks_of_points_change_no_result(monkeypatch):
    actor = Actor(Args(width=10, network="canonical"), Sizes(3, 2), [1, 2])
    torch.manual_seed(0)
    x, direction, coefficients = torch.randn(2, 7, 3), torch.randn(3), torch.randn(2, 7, 2)
    monkeypatch.setitem(network.CHUNK_UNITS, "cpu", 60)  # three points at a time

    expected = torch.autograd.functional.jvp(actor, x, direction.expand_as(x))
    torch.testing.assert_close(actor.output(x), expected[0])
    torch.testing.assert_close(actor.output_and_derivative(x, direction), expected)
    gradient = torch.autograd.grad(actor(x), actor.displacement, coefficients)
    torch.testing.assert_close(actor.weight_gradient(x, coefficients), list(gradient))
    along = torch.randn_like(actor.displacement)  # <c, F along> = <F' c, along>
    derivative = actor.weight_derivative(x, [along])
    torch.testing.assert_close((coefficients * derivative).sum(), (gradient[0] * along).sum())


WITH_A_TRAINED_HEAD = """
class Actor(Actor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.head = nn.Parameter(self.head)
NETWORKS["actor"] = Actor
"""


def test_a_copy_that_also_trains_the_head_does(extended_agent, small_args, train, read_weights):
    agent = extended_agent(WITH_A_TRAINED_HEAD)
    (edited,) = agent.train(agent.Args(**vars(small_args(episodes=1))))
    trained, frozen = read_weights(edited.folder), read_weights(train(episodes=1)[0].folder)
    assert not torch.allclose(trained["actor.head"], frozen["actor.head"])
    torch.testing.assert_close(trained["actor.displacement"], frozen["actor.displacement"])
