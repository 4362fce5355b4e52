"""A library must not win by the luck of where the host put the cores."""

import unittest
from unittest import mock

from racing.turns import Sample, Turns

NEAR, FAR = 40, 200


def after(**samples: list[tuple[float, float]]) -> Turns:
    turns = Turns()
    with mock.patch("racing.turns.quietly", lambda run, _tries: (run(), 0)):
        for name, own in samples.items():
            results = [{("allreduce", 64): Sample(*each)} for each in own]
            turns.take({name: iter(results).__next__}, len(results))
    return turns


def speed_up(turns: Turns) -> float:
    times = turns.times()
    return times["peer"][64] / times["own"][64]


class TurnsTest(unittest.TestCase):
    def test_equal_libraries_tie_whoever_had_more_near_turns(self) -> None:
        near, far = (1, NEAR), (4, FAR)
        self.assertAlmostEqual(speed_up(after(own=[near, near, far], peer=[near, far, far])), 1)

    def test_a_distance_that_one_library_never_met_is_left_out(self) -> None:
        turns = after(own=[(1, NEAR), (4, FAR)], peer=[(8, FAR), (8, FAR + 20)])
        self.assertAlmostEqual(speed_up(turns), 2)

    def test_an_unfair_cell_is_reported(self) -> None:
        self.assertIn("no distance was common", after(own=[(1, NEAR)], peer=[(4, FAR)]).placement())

    def test_tuning_ranks_a_turn_among_those_at_its_distance(self) -> None:
        turns = after(a=[(1, NEAR)], b=[(2, NEAR)], c=[(4, FAR)], d=[(5, FAR)])
        self.assertEqual(turns.standings()["allreduce", 64], ["a", "c", "d", "b"])


if __name__ == "__main__":
    unittest.main()
