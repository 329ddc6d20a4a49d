from types import SimpleNamespace

from tuner.bench.interface import Capacity
from tuner.cluster.placement import Placement, Seat
from tuner.core.task import Task

SMALL, LARGE = (Task("k", "card", "float16", {"N": n}) for n in (1, 2))


class Link:
    def __init__(self, builds, *trials):
        self.free_builds, self.free_trials, self.cards, self.dead = builds, list(trials), trials, False
        self.lost = SimpleNamespace(done=lambda: self.dead)

    def capacity(self):
        return Capacity(sum(self.free_trials), min(sum(self.free_trials), self.free_builds))


def test_a_binary_is_compiled_again_only_for_a_full_card_and_on_an_idle_core():
    placement, links = Placement(), [Link(3, 9), Link(2, 9)]
    a, b = (Seat(link, 0) for link in links)
    assert placement.for_trial(SMALL, {"X": 1}, links) == (a, True)
    a.link.free_builds = 0
    assert placement.for_trial(LARGE, {"X": 1}, links) == (a, False)
    a.link.free_trials, b.link.free_builds = [0], 0
    assert placement.for_trial(LARGE, {"X": 1}, links) == (a, False)
    b.link.free_builds = 1
    assert placement.for_trial(LARGE, {"X": 1}, links) == (b, True)


def test_a_parameter_that_leaves_the_binary_alone_is_learned():
    placement, links = Placement(), [Link(3, 9), Link(2, 9)]
    for group in (1, 2):
        seat, _ = placement.for_trial(SMALL, {"X": 1, "GROUP": group}, links)
        placement.learn(SMALL, {"X": 1, "GROUP": group}, seat, "one binary", 5.0)
    links[0].free_builds = 0
    assert placement.for_trial(SMALL, {"X": 1, "GROUP": 3}, links) == (Seat(links[0], 0), False)
    assert placement.for_trial(SMALL, {"X": 2, "GROUP": 1}, links) == (Seat(links[1], 0), True)


def test_a_task_stays_with_its_inputs_until_that_card_is_much_the_fuller():
    placement, link = Placement(), Link(1, 9, 8)

    def card(*free):
        link.free_trials = free
        return placement.for_trial(SMALL, {"X": 1}, [link])[0].card

    assert [card(9, 8), card(5, 9), card(4, 9)] == [0, 0, 1]


def test_finals_spread_over_cards_and_move_only_when_theirs_is_lost():
    placement, links = Placement(), [Link(1, 9), Link(1, 9)]
    a, b = (Seat(link, 0) for link in links)
    for task in (SMALL, LARGE):
        placement.learn(task, {"X": 1}, b, None, 5.0)
    assert [placement.for_finals(task, links) for task in (SMALL, LARGE, SMALL)] == [b, a, b]
    b.link.dead = True
    assert placement.for_finals(SMALL, links[:1]) == a
