"""CUDA tensors, on a machine with a GPU. PyTorch's own NCCL backend is the judge where it can be.

Run it with the installed package: python3 pytorch/tests/cuda_test.py
"""

import copy
import os
import runpy
import signal
import sys
import tempfile
import unittest
from datetime import timedelta

import collectives_test
import torch
import torch.distributed as dist
from collectives_test import SIZE, data
from ranks import RanksTest, fork_ranks, import_before_forking, on_ranks, reserved_port
from torch import nn

import plait
from plait._replacing import replace_backends

# About 20 ms, in the GPU's cycles.
A_WHILE = 40_000_000


def take_gpu(rank):
    """With too few GPUs, ranks share them. NCCL allows that only to ranks on different hosts."""
    gpus = torch.cuda.device_count()
    os.environ.update(NCCL_HOSTID=f"plait-{rank // gpus}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


class OnGpus(RanksTest):
    def prepare(self, rank):
        self.device = take_gpu(rank)
        return {}

    def full(self, value, count=1000):
        return torch.full((count,), float(value), device=self.device)

    def late(self, value):
        """A tensor that the current stream fills only after a while."""
        tensor = self.full(-1)
        torch.cuda._sleep(A_WHILE)
        return tensor.fill_(value)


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
        """Without tags, which NCCL lacks."""
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        for make, _, dtype in self.each():
            arrived = make(None, 4, 5)
            sent = dist.P2POp(dist.isend, make(rank, 4, 5), after)
            for work in dist.batch_isend_irecv([sent, dist.P2POp(dist.irecv, arrived, before)]):
                work.wait()
            self.same(arrived, data(before, 4, 5, dtype=dtype))
            if rank != SIZE - 1:
                dist.recv(arrived, after)
                self.same(arrived, data(after, 4, 5, dtype=dtype))
            if rank != 0:
                dist.send(make(rank, 4, 5), before)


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
                torch.cuda._sleep(A_WHILE // 10)
                loss.backward()
                optimizer.step()
            torch.cuda.synchronize()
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


class Streams(OnGpus):
    @on_ranks(2)
    def test_follows_the_current_stream_and_is_followed(self, rank):
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            for how in ("sync", "work", "future"):
                with torch.cuda.stream(stream):
                    parts = [self.full(0), self.full(0)]
                    work = dist.all_gather(parts, self.late(rank + 1), async_op=how != "sync")
                    if work is not None:
                        (work if how == "work" else work.get_future()).wait()
                    self.same(torch.cat(parts), torch.cat([self.full(1), self.full(2)]))

    @on_ranks(2)
    def test_a_temporary_outlasts_a_wait_on_another_stream(self, rank):
        strided = self.full(rank + 1, 2000)[::2]
        whole = self.full(0, 2000)
        # NCCL's first call of a kind waits for the other rank.
        dist.all_gather_single(whole.zero_(), strided, async_op=True).wait()
        torch.cuda.synchronize()
        if rank == 1:
            self.store.wait(["reused"])
        work = dist.all_gather_single(whole.zero_(), strided, async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
        del work
        # It would get the memory of the contiguous copy.
        junk = [self.full(-7) for _ in range(4)]
        torch.cuda.current_stream().synchronize()
        self.store.set("reused", "")
        torch.cuda.synchronize()
        self.same(whole, torch.cat([self.full(1), self.full(2)]))
        self.same(torch.cat(junk), self.full(-7, 4000))

    @on_ranks(2)
    def test_a_pending_collective_spoils_no_capture(self, rank):
        dist.all_reduce(self.full(0))
        summed, counted = self.full(1), self.full(0)
        counted.add_(0)
        torch.cuda.synchronize()
        if rank == 1:
            self.store.wait(["capturing"])
        work = dist.all_reduce(summed, async_op=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            counted.add_(1)
            self.store.set("capturing", "")
            while not work.is_completed():
                pass
            graph.capture_end()
        graph.replay()
        work.wait()
        self.same(torch.cat([summed, counted]), torch.cat([self.full(2), self.full(1)]))


class Failures(OnGpus):
    @on_ranks(3, killed=[1])
    def test_death_is_named_and_survivors_shrink(self, rank):
        dist.all_reduce(self.full(1))
        dist.barrier()
        self.meet("used")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died"):
            dist.all_reduce(self.full(1), async_op=True).wait(timedelta(seconds=30))
        torch.cuda.synchronize()
        dist.shrink_group([1])
        tensor = self.full(rank + 1)
        dist.all_reduce(tensor)
        self.same(tensor, self.full(4))

    @on_ranks(2)
    def test_mismatch_shows_both_sides(self, rank):
        dist.all_reduce(self.full(1))
        dist.barrier()
        self.meet("used")
        with self.assertRaisesRegex(dist.DistBackendError, "1000 float32.*2000 float32"):
            work = dist.all_reduce(self.full(1, 1000 * (rank + 1)), async_op=True)
            work.wait(timedelta(seconds=30))
        torch.cuda.synchronize()


class Parallelisms(unittest.TestCase):
    def test_each_matches_a_single_process(self):
        def body(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            script = os.path.join(os.path.dirname(__file__), "parallelisms.py")
            sys.argv[1:] = [directory, str(take_gpu(rank))]
            replace_backends()
            runpy.run_path(script, run_name="__main__")

        with tempfile.TemporaryDirectory() as directory, reserved_port() as port:
            self.assertEqual(fork_ranks(2, body), [0, 0])


if __name__ == "__main__":
    if torch.cuda.device_count() == 0:
        sys.exit("cuda_test: PyTorch sees no GPU")
    import_before_forking()
    unittest.main()
