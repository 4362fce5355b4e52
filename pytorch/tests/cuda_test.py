"""Tensors on GPUs, over the nccl plugin. PyTorch's own NCCL backend is the judge where it can be.

gpu_check runs it on real GPUs, and CI on simulated ones.
"""

import copy
import os
import runpy
import signal
import sys
import tempfile
import unittest

import collectives_test
import torch
import torch.distributed as dist
from collectives_test import SIZE, data
from cuda_arrays import Arrays  # noqa: F401 (unittest runs it)
from cuda_failures import Aborts, Failures  # noqa: F401 (unittest runs them)
from gpus import Gpu, OnGpus, find_gpus, needs_a_real_gpu, needs_a_simulated_gpu
from ranks import fork_ranks, import_before_forking, on_ranks, reserved_port
from torch import nn

import plait
from plait._replacing import replace_backends

synchronize = torch.accelerator.synchronize


class Staged(OnGpus, collectives_test.Collectives):
    def prepare(self, rank):
        return {**super().prepare(rank), "pg_options": plait.Options("shm")}

    def cases(self):
        return [(torch.float32, False), (torch.int16, True)]


class OnNccl(Staged):
    def prepare(self, rank):
        return OnGpus.prepare(self, rank)

    @on_ranks(SIZE)
    def test_send_and_receive(self, rank):
        """Tags are ignored, as on PyTorch's NCCL backend."""
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        for make, _, dtype in self.each():
            arrived = make(None, 4, 5)
            sent = dist.P2POp(dist.isend, make(rank, 4, 5), after)
            for work in dist.batch_isend_irecv([sent, dist.P2POp(dist.irecv, arrived, before)]):
                work.wait()
            self.same(arrived, data(before, 4, 5, dtype=dtype))
            if rank != SIZE - 1:
                dist.recv(arrived, after, tag=-3)
                self.same(arrived, data(after, 4, 5, dtype=dtype))
            if rank != 0:
                dist.send(make(rank, 4, 5), before, tag=7)

    @on_ranks(2)
    def test_float8(self, rank):
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            tensor = torch.tensor([1.0 + rank, -0.5, 0]).to(dtype).to(self.device)
            dist.all_reduce(tensor)
            self.same(tensor.cpu().float(), torch.tensor([3.0, -1, 0]))


@needs_a_real_gpu
class BesideNccl(OnGpus):
    @on_ranks(2)
    def test_reductions_give_the_same_bits(self, rank):
        theirs = dist.new_group(backend="nccl")
        torch.manual_seed(rank)
        for dtype in (torch.float32, torch.bfloat16, torch.half, torch.int64, torch.uint8):
            for op in ("SUM", "AVG", "MIN", "MAX", "PRODUCT"):
                for count in (1, 100_003):
                    own = (torch.rand(count, device=self.device) * 9).to(dtype)
                    judged = own.clone()
                    dist.all_reduce(own, getattr(dist.ReduceOp, op))
                    dist.all_reduce(judged, getattr(dist.ReduceOp, op), theirs)
                    self.same(own, judged)

    def check_training(self, rank, wrap):
        torch.manual_seed(0)
        torch.backends.cudnn.deterministic = True
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 36, 2000)]
        module = nn.Sequential(*layers, nn.ReLU(), nn.Linear(2000, 4)).to(self.device)
        theirs = dist.new_group(backend="nccl")
        judge = nn.parallel.DistributedDataParallel(copy.deepcopy(module), process_group=theirs)
        for model in (wrap(module), judge):
            torch.manual_seed(rank)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            for _ in range(6):
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(torch.randn(5, 3, 8, 8, device=self.device)).square().mean()
                self.gpu.keep_busy()
                loss.backward()
                optimizer.step()
            synchronize()
        for name, tensor in module.state_dict().items():
            self.same(tensor, judge.module.state_dict()[name])

    @on_ranks(2)
    def test_stock_ddp(self, rank):
        self.check_training(rank, lambda m: nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1))

    @on_ranks(2)
    def test_plait_ddp(self, rank):
        self.check_training(rank, lambda m: plait.ddp.DistributedDataParallel(m, bucket_cap_mb=1))

    @on_ranks(2)
    def test_plait_ddp_with_views_on_a_side_stream(self, rank):
        options = {"bucket_cap_mb": 1, "gradient_as_bucket_view": True}
        with torch.cuda.stream(torch.cuda.Stream()):
            self.check_training(rank, lambda m: plait.ddp.DistributedDataParallel(m, **options))

    def test_each_parallelism_matches_a_single_process(self):
        def body(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            script = os.path.join(os.path.dirname(__file__), "parallelisms.py")
            sys.argv[1:] = [directory, str(Gpu(rank).device)]
            replace_backends()
            runpy.run_path(script, run_name="__main__")

        with tempfile.TemporaryDirectory() as directory, reserved_port() as port:
            self.assertEqual(fork_ranks(2, body), [0, 0])


class Streams(OnGpus):
    @on_ranks(2)
    def test_follows_the_current_stream_and_is_followed(self, rank):
        for stream in (torch.accelerator.current_stream(), torch.Stream(self.device)):
            for how in ("sync", "work", "future"):
                with stream:
                    parts = [self.full(0), self.full(0)]
                    work = dist.all_gather(parts, self.late(rank + 1), async_op=how != "sync")
                    if work is not None:
                        (work if how == "work" else work.get_future()).wait()
                    self.same(torch.cat(parts), torch.cat([self.full(1), self.full(2)]))

    @on_ranks(2)
    def test_a_temporary_outlasts_a_wait_on_another_stream(self, rank):
        strided = self.full(rank + 1, 2000)[::2]
        whole, junk = self.full(0, 2000), self.full(-7)
        dist.all_gather_single(whole, self.full(0), async_op=True).wait()
        synchronize()
        with self.gpu.stalled():
            work = dist.all_gather_single(whole, strided, async_op=True)
            with torch.Stream(self.device):
                work.wait()
            del work
            # One would get the memory of the contiguous copy.
            copies = [torch.empty_like(junk).copy_(junk) for _ in range(8)]
            torch.accelerator.current_stream().synchronize()
        synchronize()
        self.same(whole, torch.cat([self.full(1), self.full(2)]))
        self.same(torch.cat(copies), self.full(-7, 8000))

    @on_ranks(2)
    def test_the_group_follows_its_tensors_device(self, rank):
        """It is made before the device is chosen, which is not the local rank's."""
        index = (1 - rank) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        self.device = torch.device(self.device.type, index)
        tensor = self.full(1)
        dist.all_reduce(tensor)
        self.same(tensor, self.full(2))

    @needs_a_simulated_gpu
    @on_ranks(2)
    def test_what_a_call_costs(self, rank):
        tensors = [self.full(1) for _ in range(3)]

        def coalesced():
            with dist._coalescing_manager(async_ops=True) as batch:
                for tensor in tensors:
                    dist.all_reduce(tensor)
            batch.wait()

        def exchange():
            ops = [(dist.isend, tensors[0]), (dist.irecv, tensors[1])]
            for work in dist.batch_isend_irecv([dist.P2POp(*op, 1 - rank) for op in ops]):
                work.wait()

        # On the group's stream, a call waits for the caller's, and is waited for.
        on_its_own_stream = {"launches": 1, "records": 3, "waits": 2}
        for call, expected in (
            (lambda: dist.all_reduce(tensors[0]), {"launches": 1, "records": 1}),
            (lambda: dist.all_reduce(tensors[0], async_op=True).wait(), on_its_own_stream),
            (coalesced, on_its_own_stream),
            (exchange, on_its_own_stream),
        ):
            for _ in range(2):
                call()
            synchronize()
            with self.gpu.stalled():
                before = self.gpu.counts()
                call()
                spent = {name: count - before[name] for name, count in self.gpu.counts().items()}
            # Events are reused once their call is known to be over.
            self.assertLessEqual(spent.pop("new events"), 2)
            self.assertEqual({name: count for name, count in spent.items() if count}, expected)
            synchronize()


class Pipelines(OnGpus):
    @on_ranks(3)
    def test_a_pending_receive_holds_up_nothing(self, rank):
        other = dist.new_group()
        for turn, how in enumerate(("work", "future")):
            arrived = self.full(0, 2000)[::2]
            pending = dist.irecv(arrived, 1) if rank == 0 else None
            for group in (None, other):
                tensor = self.full(1)
                dist.all_reduce(tensor, group=group, async_op=True).wait()
                self.same(tensor, self.full(3))
            if rank != 1:
                tensor = self.full(rank)
                dist.send(tensor, 0) if rank == 2 else dist.recv(tensor, 2)
                self.same(tensor, self.full(2))
            self.meet(how)
            if rank == 1:
                dist.send(self.late(5 + turn), 0)
            if rank == 0:
                (pending if how == "work" else pending.get_future()).wait()
                self.same(arrived, self.full(5 + turn))

    @on_ranks(2)
    def test_a_wait_covers_no_later_receive(self, rank):
        """The second message is sent only once the first has been read."""
        if rank == 1:
            self.store.wait(["posted"])
            dist.send(self.full(1), 0)
            self.store.wait(["read"])
            dist.send(self.full(2), 0)
            return
        first, second = self.full(0), self.full(0)
        works = [dist.irecv(first, 1), dist.irecv(second, 1)]
        self.store.set("posted", "")
        works[0].wait()
        self.same(first, self.full(1))
        self.store.set("read", "")
        works[1].wait()
        self.same(second, self.full(2))


class Graphs(OnGpus):
    @on_ranks(2)
    def test_collectives_and_messages_replay(self, rank):
        summed, gathered, arrived = self.full(1), self.full(0, 2000), self.full(0)

        def body():
            dist.all_reduce(summed)
            dist.all_gather_single(gathered, summed, async_op=True).wait()
            ops = [
                dist.P2POp(dist.isend, summed, 1 - rank),
                dist.P2POp(dist.irecv, arrived, 1 - rank),
            ]
            for work in dist.batch_isend_irecv(ops):
                work.wait()

        # Not even a warm-up is needed.
        replay = self.gpu.capture(body)
        for expected in (2, 4, 8):
            replay()
            self.same(torch.cat([summed, gathered, arrived]), self.full(expected, 4000))
        body()
        self.same(arrived, self.full(16))

    @on_ranks(2)
    def test_a_refusal_leaves_the_capture_and_the_group_usable(self, rank):
        tensor, shorts = self.full(1), torch.ones(3, dtype=torch.int16).to(self.device)

        def body():
            with self.assertRaisesRegex(dist.DistBackendError, "int16 runs on the host"):
                dist.all_reduce(shorts, async_op=True)
            with self.assertRaisesRegex(RuntimeError, "barrier.*cannot be captured"):
                dist.barrier()
            dist.all_reduce(tensor)

        self.gpu.capture(body)()
        dist.all_reduce(shorts)
        self.same(tensor, self.full(2))
        self.same(shorts, torch.full((3,), 2, dtype=torch.int16))

    @on_ranks(2)
    def test_a_mismatch_is_raised_at_the_capture(self, rank):
        tensor = self.full(1, 1000 * (rank + 1))
        with self.assertRaisesRegex(dist.DistBackendError, "1000 float32.*2000 float32"):
            self.gpu.capture(lambda: dist.all_reduce(tensor, async_op=True).wait())

    @on_ranks(2, killed=[1], aborted=[0], says="rank 1 died")
    def test_a_death_during_a_replay_is_named(self, rank):
        tensor = self.full(1)
        replay = self.gpu.capture(lambda: dist.all_reduce(tensor))
        replay()
        dist.barrier()
        self.meet("replayed")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        replay()
        synchronize()
        self.fail("it could have saved the result")

    @on_ranks(2)
    def test_destroying_the_group_waits_for_a_replay(self, rank):
        tensor = self.full(1)
        replay = self.gpu.capture(lambda: dist.all_reduce(tensor))
        self.gpu.keep_busy()
        replay()
        end = torch.accelerator.current_stream().record_event()
        dist.destroy_process_group()
        self.assertTrue(end.query())
        self.same(tensor, self.full(2))

    @on_ranks(2)
    def test_a_pending_collective_spoils_no_capture(self, rank):
        self.warm_up()
        summed, source, target = self.full(1), self.full(5), self.full(0)
        works = []

        def body():
            target.copy_(source)
            self.store.set("capturing", "")
            while not works[0].is_completed():
                pass

        if rank == 1:
            self.store.wait(["capturing"])
        synchronize()
        works.append(dist.all_reduce(summed, async_op=True))
        replay = self.gpu.capture(body, waits=False)
        replay()
        works[0].wait()
        self.same(torch.cat([summed, target]), torch.cat([self.full(2), self.full(5)]))

    @needs_a_real_gpu
    @on_ranks(2)
    def test_compiled_with_reduced_overhead(self, rank):
        from torch._dynamo.utils import counters

        @torch.compile(mode="reduce-overhead")
        def step(inputs):
            doubled = inputs * 2
            dist.all_reduce(doubled)
            return doubled + 1

        for value in range(5):
            self.same(step(self.full(value + rank)), self.full(4 * value + 3))
        self.assertEqual(counters["inductor"]["cudagraph_skips"], 0)

    @needs_a_real_gpu
    @on_ranks(2)
    def test_a_whole_step_of_plait_ddp_replays(self, rank):
        inputs = self.full(1, 4)
        with torch.Stream(self.device):
            model = plait.ddp.DistributedDataParallel(Scales(4).to(self.device))
            for _ in range(3):
                model(inputs).sum().backward()
        synchronize()
        model.zero_grad()
        replay = self.gpu.capture(lambda: model(inputs).sum().backward())
        for value in (2, 4):
            inputs.fill_(value * rank)
            replay()
            self.same(model.module.weights[0].grad, self.full(value / 2, 4))


class Scales(nn.Module):
    """Its gradients come in the order that the first buckets do not expect."""

    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(count) for _ in range(8))
        self.register_buffer("mark", torch.zeros(1))

    def forward(self, inputs):
        for weight in reversed(self.weights):
            inputs = inputs * weight
        return inputs


class Ddp(OnGpus):
    def step(self, model, value, count=4):
        model.zero_grad()
        model(self.full(value, count)).backward(self.full(1, count))

    @on_ranks(2)
    def test_a_backward_pass_does_not_wait_for_the_device(self, rank):
        model = plait.ddp.DistributedDataParallel(Scales(4).to(self.device), bucket_cap_mb=0)
        for _ in range(2):
            self.step(model, 1)
        model.zero_grad()
        outputs, ones = model(self.full(4 * rank, 4)), self.full(1, 4)
        synchronize()
        with self.gpu.stalled():
            outputs.backward(ones)
            self.assertFalse(torch.accelerator.current_stream().record_event().query())
        for weight in model.module.weights:
            self.same(weight.grad, self.full(2, 4))
        with self.assertRaisesRegex(RuntimeError, "TORCH_NCCL_ASYNC_ERROR_HANDLING=2"):
            model.recover()

    @on_ranks(2)
    def test_buckets_are_pytorchs_memory_and_never_doubled(self, rank):
        count = 1 << 18
        whole = 8 * 4 * count
        module = Scales(count).to(self.device)
        self.gpu.peak_bytes()
        before = self.gpu.peak_bytes()
        model = plait.ddp.DistributedDataParallel(
            module, bucket_cap_mb=1, gradient_as_bucket_view=True
        )
        self.assertGreaterEqual(self.gpu.peak_bytes() - before, whole)
        outputs, ones = model(self.full(4 * rank, count)), self.full(1, count)

        def forget_peak(_):
            self.gpu.peak_bytes()

        # By the last gradient, the activations are gone. The buckets are then rebuilt.
        module.weights[-1].register_post_accumulate_grad_hook(forget_peak)
        outputs.backward(ones)
        self.assertLess(self.gpu.peak_bytes() - before, 2 * whole)
        for weight in module.weights:
            self.same(weight.grad, self.full(2, count))

    @on_ranks(2)
    def test_a_rank_that_is_in_another_collective_is_named(self, rank):
        model = plait.ddp.DistributedDataParallel(Scales(4).to(self.device))
        self.step(model, 1)
        dist.barrier()
        self.meet("stepped")
        with self.assertRaisesRegex(dist.DistBackendError, "ranks disagree.*barrier"):
            dist.barrier() if rank == 0 else self.step(model, 1)

    @on_ranks(2)
    def test_uneven_inputs(self, rank):
        model = plait.ddp.DistributedDataParallel(Scales(4).to(self.device))
        with model.join():
            for _ in range(1 + rank):
                self.step(model, 4)
        self.same(model.module.weights[0].grad, self.full(2 if rank == 1 else 4, 4))

    @on_ranks(3, killed=[1], env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"})
    def test_plait_ddp_recovers_if_it_may_live_on(self, rank):
        model = plait.ddp.DistributedDataParallel(Scales(4).to(self.device))
        Ddp.step(self, model, 1)
        self.kill_rank_1(rank)
        with self.assertRaisesRegex(RuntimeError, "rank 1 died"):
            Ddp.step(self, model, 1)
        self.assertFalse(model.recover())
        Ddp.step(self, model, rank)
        self.same(model.module.weights[0].grad, self.full(1, 4))


if __name__ == "__main__":
    find_gpus()
    import_before_forking()
    unittest.main()
