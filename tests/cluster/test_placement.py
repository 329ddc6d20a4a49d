from types import SimpleNamespace

from tuner.bench.interface import Capacity
from tuner.cluster.placement import Device, Placement
from tuner.core.task import Task

SMALL, LARGE = (Task("k", "card", "float16", {"N": n}) for n in (1, 2))


class NodeClient:
    def __init__(self, builds, *trials):
        self.free_builds, self.free_trials, self.cards, self.dead = builds, list(trials), trials, False
        self.lost = SimpleNamespace(done=lambda: self.dead)

    def capacity(self):
        return Capacity(sum(self.free_trials), min(sum(self.free_trials), self.free_builds))


def test_a_binary_is_compiled_again_only_for_a_full_card_and_on_an_idle_core():
    placement, nodes = Placement(), [NodeClient(3, 9), NodeClient(2, 9)]
    a, b = (Device(node, 0) for node in nodes)
    assert placement.for_trial(SMALL, {"X": 1}, nodes) == (a, True)
    a.node.free_builds = 0
    assert placement.for_trial(LARGE, {"X": 1}, nodes) == (a, False)
    a.node.free_trials, b.node.free_builds = [0], 0
    assert placement.for_trial(LARGE, {"X": 1}, nodes) == (a, False)
    b.node.free_builds = 1
    assert placement.for_trial(LARGE, {"X": 1}, nodes) == (b, True)


def test_a_parameter_that_leaves_the_binary_alone_is_learned():
    placement, nodes = Placement(), [NodeClient(3, 9), NodeClient(2, 9)]
    for group in (1, 2):
        device, _ = placement.for_trial(SMALL, {"X": 1, "GROUP": group}, nodes)
        placement.learn(SMALL, {"X": 1, "GROUP": group}, device, "one binary", 5.0)
    nodes[0].free_builds = 0
    assert placement.for_trial(SMALL, {"X": 1, "GROUP": 3}, nodes) == (Device(nodes[0], 0), False)
    assert placement.for_trial(SMALL, {"X": 2, "GROUP": 1}, nodes) == (Device(nodes[1], 0), True)


def test_a_task_stays_with_its_inputs_until_that_card_is_much_the_fuller():
    placement, node = Placement(), NodeClient(1, 9, 8)

    def card(*free):
        node.free_trials = free
        return placement.for_trial(SMALL, {"X": 1}, [node])[0].card

    assert [card(9, 8), card(5, 9), card(4, 9)] == [0, 0, 1]


def test_finals_spread_over_cards_and_move_only_when_theirs_is_lost():
    placement, nodes = Placement(), [NodeClient(1, 9), NodeClient(1, 9)]
    a, b = (Device(node, 0) for node in nodes)
    for task in (SMALL, LARGE):
        placement.learn(task, {"X": 1}, b, None, 5.0)
    assert [placement.for_finals(task, nodes) for task in (SMALL, LARGE, SMALL)] == [b, a, b]
    b.node.dead = True
    assert placement.for_finals(SMALL, nodes[:1]) == a
