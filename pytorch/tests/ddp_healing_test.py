"""plait.ddp.heal, with deaths at chosen and at random moments."""

import collections
import gc
import math
import os
import random
import signal
import tempfile
import time
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from ddp_lives import die, run_lives
from ranks import RanksTest, import_before_forking, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from plait import _healing, _wire
from plait._backend import backend_of
from plait._training_state import TrainingState
from plait.ddp import DistributedDataParallel, heal

KILLED = -signal.SIGKILL
STEPS = 12
PAUSE = timedelta(seconds=0.5)


class Trainer:
    def __init__(self, life, wrap=DistributedDataParallel, width=8, steps=STEPS, **options):
        # Each replacement begins with other weights.
        torch.manual_seed(life[1])
        self.module = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
        self.module.register_buffer("unsaved", torch.rand(3), persistent=False)
        self.model = wrap(self.module, bucket_cap_mb=1e-5, **options)
        self.optimizer = torch.optim.AdamW(self.module.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, steps)
        self.log = {"numbers": []}
        self.steps = steps

    def heal(self, **options):
        given = self.model, self.optimizer, self.scheduler, self.log
        return heal(*given, steps=self.steps, **options)

    def backward(self, number):
        generator = torch.Generator().manual_seed(number)
        share = torch.randn(24, 4, generator=generator)[dist.get_rank() :: dist.get_world_size()]
        self.optimizer.zero_grad()
        self.model(share).square().mean().backward()

    def update(self, number):
        self.optimizer.step()
        self.scheduler.step()
        self.log["numbers"].append(number)

    def train(self, number):
        self.backward(number)
        self.update(number)

    def result(self):
        return {
            "parameters": [each.detach() for each in self.module.parameters()],
            "unsaved": self.module.unsaved,
            "optimizer": self.optimizer.state_dict()["state"],
            "rate": self.scheduler.get_last_lr(),
            "numbers": self.log["numbers"],
            "size": dist.get_world_size(),
        }


class Healing(unittest.TestCase):
    def identical(self, outcomes, lives, expected=None, steps=STEPS):
        """Those lives ended alike, each step having been applied once. Returns their result."""
        for life in lives:
            self.assertIsInstance(outcomes.get(life), dict, outcomes)
            expected = expected or outcomes[life]
            torch.testing.assert_close(outcomes[life], expected, rtol=0, atol=0)
        self.assertEqual(expected["numbers"], list(range(steps)))
        return expected

    def test_ends_as_pytorchs_ddp_does_with_no_death(self):
        def unbroken(life):
            trainer = Trainer(life, nn.parallel.DistributedDataParallel, process_group=gloo())
            for number in range(STEPS):
                trainer.train(number)
            return trainer.result()

        def gloo():
            return dist.new_group(backend="gloo")

        def broken(life):
            dist.barrier()
            trainer = Trainer(life, gradient_as_bucket_view=views)
            if not views:
                trainer.model.register_comm_hook(None, allreduce_hook)
            for step in trainer.heal(min_size=2):
                with step:
                    self.assertEqual((step.rank, step.size), (life[0], 2))
                    self.assertEqual(trainer.model.steps, step.number)
                    moment = (*life, step.number)
                    if moment == (0, 0, 0):
                        die()
                    if moment == (1, 0, 3):
                        trainer.module[0].weight.register_hook(lambda _: die())
                    trainer.backward(step.number)
                    if moment in ((0, 1, 6), (1, 1, STEPS - 1)):
                        die()
                    trainer.update(step.number)
            return trainer.result()

        expected = run_lives(2, unbroken)[0, 0]
        for views in (False, True):
            with self.subTest(views=views):
                self.identical(run_lives(2, broken), [(0, 2), (1, 2)], expected)

    def test_a_newcomer_at_rank_0_does_not_spoil_the_buffers(self):
        def body(life):
            trainer = Trainer(life)
            for step in trainer.heal(min_size=2):
                with step:
                    self.assertEqual(trainer.module[1].num_batches_tracked, step.number)
                    trainer.train(step.number)
                    if (*life, step.number) == (0, 0, 4):
                        die()
            return trainer.result()

        self.identical(run_lives(2, body), [(0, 1), (1, 0)])

    def test_a_step_is_repeated_after_its_scaler_has_unscaled(self):
        def body(life):
            trainer, scaler = Trainer(life), torch.GradScaler("cpu")
            given = trainer.model, trainer.optimizer, trainer.scheduler, trainer.log, scaler
            for step in heal(*given, steps=STEPS, min_size=2):
                with step:
                    trainer.optimizer.zero_grad()
                    scaler.scale(trainer.model(torch.eye(4)).square().mean()).backward()
                    scaler.unscale_(trainer.optimizer)
                    if (*life, step.number) == (1, 0, 3):
                        die()
                    dist.barrier()
                    scaler.step(trainer.optimizer)
                    scaler.update()
                    trainer.log["numbers"].append(step.number)
            return trainer.result()

        self.identical(run_lives(2, body), [(0, 0), (1, 1)])

    def test_a_pause_and_a_step_that_is_cut_short_are_reported(self):
        def body(life):
            trainer = Trainer(life)
            with mock.patch.object(_healing, "say") as say:
                for step in trainer.heal(min_size=2):
                    with step:
                        trainer.train(step.number)
                        if (*life, step.number) == (1, 0, 3):
                            die()
                        dist.barrier()
            return " ".join(call.args[0] for call in say.call_args_list)

        said = run_lives(2, body)[0, 0]
        self.assertIn("step 3 counts", said)
        self.assertIn("step 4 waits for 2 ranks and has 1", said)

    def test_survivors_train_on_while_a_replacement_loads(self):
        def body(life):
            trainer = Trainer(life)
            while life == (0, 1) and not loaded.exists():
                time.sleep(0.005)
            sizes = []
            for step in trainer.heal():
                with step:
                    if (*life, step.number) == (0, 0, 2):
                        die()
                    if step.regrouped:
                        sizes.append(step.size)
                        everyone = dist.new_group()
                    if step.number == 6 and step.size == 2 and step.rank == 0:
                        loaded.touch()
                        while not _healing.native.waiting(backend_of(dist.group.WORLD), PAUSE):
                            pass
                    dist.barrier(everyone)
                    trainer.train(step.number)
            self.assertEqual(sizes, [3] if life == (0, 1) else [3, 2, 3])
            with self.assertRaisesRegex(RuntimeError, "no store for another backend"):
                dist.new_group(backend="gloo")
            return trainer.result()

        with tempfile.TemporaryDirectory() as directory:
            loaded = Path(directory, "loaded")
            self.identical(run_lives(3, body), [(0, 1), (1, 0), (2, 0)])

    def test_a_survivor_that_missed_the_end_of_a_step_catches_up(self):
        def fail_here():
            backend_of(dist.group.WORLD).abort()
            dist.barrier()

        def body(life):
            trainer = Trainer(life)
            tries = collections.Counter()
            for step in trainer.heal():
                with step:
                    tries[step.number] += 1
                    trainer.backward(step.number)
                    # Rank 0 fails once rank 1 has finished the backward pass.
                    if step.number in (3, STEPS - 1):
                        dist.recv(torch.ones(1), 1) if life[0] == 0 else dist.send(torch.ones(1), 0)
                        if life[0] == 0:
                            fail_here()
                    trainer.update(step.number)
                    if step.number == 7:
                        fail_here()
            return trainer.result()

        self.identical(run_lives(2, body), [(0, 0), (1, 0)])

    def test_outlives_deaths_in_admission_and_in_the_handing_over(self):
        def on_call(owner, name, count):
            calls, original = iter(range(1, 1000)), getattr(owner, name)
            setattr(owner, name, lambda *a: die() if next(calls) == count else original(*a))

        def body(life):
            trainer = Trainer(life)
            if life == (3, 1):
                on_call(_healing, "replace_default_group", 1)
            if life == (3, 2):
                on_call(dist, "recv", 5)
            for step in trainer.heal(min_size=4):
                with step:
                    moment = (*life, step.number)
                    if moment == (0, 0, 5):
                        on_call(dist, "send", 5)
                    if moment == (1, 0, 8):
                        on_call(_healing.native, "admit", 1)
                    if moment in ((3, 0, 2), (3, 3, 6), (3, 4, 9)):
                        die()
                    trainer.train(step.number)
            return trainer.result()

        self.identical(run_lives(4, body), [(0, 1), (1, 1), (2, 0), (3, 5)])

    def test_stays_identical_through_deaths_at_random_moments(self):
        def body(life):
            trainer = Trainer(life, steps=60)
            delays = [random.Random(f"{seed} {life}").uniform(0.001, 0.04)]

            def die_soon():
                if delays:
                    signal.setitimer(signal.ITIMER_REAL, delays.pop())

            # Rank 1 lives, so that the state does. Odd lives die at about the time they join.
            is_doomed = life[0] != 1 and life[1] < 5
            if is_doomed and life[1] % 2 == 1:
                die_soon()
            for count, step in enumerate(trainer.heal(min_size=4)):
                with step:
                    if is_doomed and (count == 2 or step.number == 59):
                        die_soon()
                    if is_doomed and step.number == 59:
                        signal.pause()
                    trainer.train(step.number)
            return trainer.result()

        for seed in range(int(os.environ.get("TRIALS", "1"))):
            with self.subTest(seed=seed):
                outcomes = run_lives(4, body, lambda life, code: life[1] < 5)
                self.identical(outcomes, [(0, 5), (1, 0), (2, 5), (3, 5)], steps=60)

    def test_newcomers_alone_do_not_train(self):
        def body(life):
            trainer = Trainer(life)
            if life == (0, 0):
                _wire.send = lambda *_: die()
            for step in trainer.heal(min_size=2):
                with step:
                    self.assertEqual(life[1], 0)
                    if (*life, step.number) == (1, 0, 2):
                        die()
                    trainer.train(step.number)

        outcomes = run_lives(2, body, lambda life, _: life == (1, 0))
        self.assertEqual(outcomes[0, 0], KILLED)
        self.assertIn("only newcomers are left", outcomes[1, 1])

    def test_a_newcomer_that_differs_is_refused_and_harms_nobody(self):
        def body(life):
            count = life[1]
            compression = torch.bfloat16 if count == 2 else None
            trainer = Trainer(life, width=9 if count == 1 else 8, compression=compression)
            if count == 3:
                trainer.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
            if count == 4:
                trainer.train(0)
            if count == 5:
                dist.all_reduce(torch.ones(1))
            for step in trainer.heal(min_size=2):
                with step:
                    if (*life, step.number) == (0, 0, 2):
                        die()
                    trainer.train(step.number)
            return trainer.result()

        outcomes = run_lives(2, body, lambda life, _: life[1] < 6)
        self.identical(outcomes, [(0, 6), (1, 0)])
        self.assertRegex(outcomes[0, 1], r'1 has "0.weight" .*\[8, 4\].* but rank 0 .*\[9, 4\]')
        self.assertRegex(outcomes[0, 2], "called heal otherwise than rank 1 did.*bfloat16")
        self.assertIn("AdamW cannot take the job's state", outcomes[0, 3])
        self.assertIn("does not have the job's weights yet", outcomes[0, 4])
        self.assertIn("has no peers until", outcomes[0, 5])

    def test_replacements_leave_nothing_behind(self):
        def usage():
            gc.collect()
            maps = Path("/proc/self/maps").read_text().splitlines()
            kinds = dist.ProcessGroup, _healing.native.Backend, _healing.native.Replica
            return {
                "descriptors": len(os.listdir("/proc/self/fd")),
                "threads": len(os.listdir("/proc/self/task")),
                "shared mappings": sum(" rw-s " in line for line in maps),
                "objects": sum(type(each) in kinds for each in gc.get_objects()),
            }

        def body(life):
            trainer = Trainer(life, steps=count, gradient_as_bucket_view=True)
            replica, used = trainer.model._replica(), {}
            gc.freeze()
            for step in trainer.heal(min_size=2):
                with step:
                    if life[0] == 1 and step.number > life[1]:
                        die()
                    trainer.train(step.number)
                    if life[0] == 0 and step.number in (*early, *late):
                        used[step.number] = usage()
            # The replica owns the hooks on the parameters, which so are made only once.
            self.assertIs(trainer.model._replica(), replica)
            return used

        count = int(os.environ.get("REPLACEMENTS", "20"))
        early, late = range(2, 5), range(count - 3, count)
        used = run_lives(2, body)[0, 0]
        self.assertIsInstance(used, dict, used)
        for name in used[early[0]]:
            # At any one step the last group may have yet to close, or the new store to start.
            growth = min(used[each][name] for each in late) - max(
                used[each][name] for each in early
            )
            self.assertLess(growth, 8, used)


class Misuse(RanksTest):
    def prepare(self, rank):
        self.directory = tempfile.TemporaryDirectory()
        self.place = f"file://{self.directory.name}/job"
        return {}

    def train(self, trainer, *state, **options):
        for step in heal(*state, steps=3, rendezvous=self.place, **options):
            with step:
                trainer.train(step.number)

    @on_ranks(1)
    def test_bad_arguments_are_named_at_once(self, rank):
        trainer = Trainer((0, 0))
        model = trainer.model
        for state, options, kind, words in [
            ([trainer.module], {}, TypeError, "needs a plait.ddp.DistributedDataParallel"),
            ([model, 100], {}, TypeError, "given a int.*steps=N"),
            ([model, {"a": [print]}], {}, TypeError, r"dict\['a'\]\[0\] is a builtin_function"),
            ([model], {"min_size": 0}, ValueError, "min_size is 0"),
            ([model], {"rendezvous": ""}, ValueError, "tell heal where newcomers find it"),
            ([model], {"start": -1}, ValueError, "start is -1"),
        ]:
            with self.assertRaisesRegex(kind, words):
                heal(*state, steps=3, **{"rendezvous": self.place, **options})

    @on_ranks(1)
    def test_a_forgotten_optimizer_is_named(self, rank):
        trainer = Trainer((0, 0))
        with self.assertRaisesRegex(ValueError, "pass the AdamW that updates the model"):
            self.train(trainer, trainer.model)

    @on_ranks(1)
    def test_a_forgotten_scheduler_is_named(self, rank):
        trainer = Trainer((0, 0))
        with self.assertRaisesRegex(ValueError, "pass the scheduler of the AdamW"):
            self.train(trainer, trainer.model, trainer.optimizer)

    @on_ranks(1)
    def test_the_loop_needs_its_with_and_comes_once(self, rank):
        trainer = Trainer((0, 0))
        with self.assertRaisesRegex(RuntimeError, "under `with step:`"):
            for step in trainer.heal(start=5, rendezvous=self.place):
                self.assertEqual(step.number, 5)
        with self.assertRaisesRegex(RuntimeError, "one loop of heal"):
            trainer.heal()

    @on_ranks(1)
    def test_a_failure_that_no_shrink_mends_is_raised(self, rank):
        tries = 0
        with self.assertRaisesRegex(dist.DistBackendError, "aborted"):
            for step in Trainer((0, 0)).heal(rendezvous=self.place):
                with step:
                    tries += 1
                    backend_of(dist.group.WORLD).abort()
                    dist.barrier()
        self.assertEqual(tries, 3)

    @on_ranks(1, timeout=PAUSE)
    def test_a_pause_for_ranks_ends_at_the_timeout(self, rank):
        with self.assertRaisesRegex(TimeoutError, "1 of the 2 ranks"):
            next(Trainer((0, 0)).heal(min_size=2, rendezvous=self.place))


class Wire(RanksTest):
    @on_ranks(2)
    def test_carries_values_exactly_and_unpickles_nothing(self, rank):
        torch.manual_seed(0)
        tied = torch.rand(3)
        tensors = {
            "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "strided": torch.rand(6, 6).to(torch.bfloat16)[::2, 1],
            "expanded": torch.tensor(True).expand(2, 2),
            "conjugate": torch.rand(2, dtype=torch.cfloat).conj(),
            "scalar": torch.tensor(7),
            "empty": torch.empty(0, 3),
            "sparse": torch.eye(3).to_sparse(),
            "array": np.arange(6).reshape(2, 3).T,
            "tied": [tied, tied.detach()],
        }
        plain = {
            (1, "a"): collections.Counter({3: 2}),
            2: [None, True, 2**80, 0.1, -math.inf, "tensor", b"\xff", {4}, np.float64(0.3)],
            "list": ["tensor", 0, []],
            "types": (torch.float16, torch.Size([2]), collections.OrderedDict(a=1)),
        }
        cpu = torch.device("cpu")
        if rank == 0:
            return _wire.send(_wire.encode([("a", tensors), ("b", plain)]), 1, cpu)
        with mock.patch("pickle.Unpickler", None), mock.patch("torch.load", None):
            got, got_plain = _wire.receive(0, cpu, lambda: None)
        torch.testing.assert_close(got, tensors, rtol=0, atol=0)
        self.assertEqual(got["channels last"].stride(), tensors["channels last"].stride())
        self.assertEqual(got["tied"][0].data_ptr(), got["tied"][1].data_ptr())
        self.assertEqual(repr(got_plain), repr(plain))

    def test_wider_optimizer_state_is_not_rounded(self):
        weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        source, target = torch.optim.SGD([weight]), torch.optim.SGD([weight])
        source.state[weight]["master"] = torch.tensor(1 / 3)
        TrainingState([target], []).load([source.state_dict()])
        self.same(target.state[weight]["master"], torch.tensor(1 / 3))


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
