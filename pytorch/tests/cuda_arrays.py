"""plait.Group on CUDA tensors, which reach it through DLPack. cuda_test.py runs these."""

import tempfile

import torch
from gpus import OnGpus, needs_a_real_gpu
from ranks import fork_ranks

import plait


@needs_a_real_gpu
class Arrays(OnGpus):
    def on_two_ranks(self, body):
        def run(rank):
            self.prepare(rank)
            body(rank, f"file://{directory}/store")

        with tempfile.TemporaryDirectory() as directory:
            self.assertEqual(fork_ranks(2, run), [0, 0])

    def test_a_call_follows_the_arrays_stream(self):
        def body(rank, rendezvous):
            for backend in ("auto", "nccl", "shm"):
                place = {"name": backend, "rendezvous": rendezvous, "rank": rank, "size": 2}
                with plait.Group(backend, **place) as group, torch.Stream(self.device):
                    for value in (1, 2, 3):
                        summed = group.allreduce(self.late(value + rank))
                        self.same(summed, self.full(2 * value + 1))

        self.on_two_ranks(body)

    def test_a_newcomer_takes_part(self):
        def body(rank, rendezvous):
            if rank == 0:
                parent = plait.Group("nccl", rendezvous=rendezvous, rank=0, size=1)
                self.same(parent.allreduce(self.late(5)), self.full(5))
                parent.listen()
                self.assertEqual(parent.waiting(30), 1)
                group = parent.admit()
                parent.close()
            else:
                group = plait.Group.join(rendezvous=rendezvous)
            with group:
                self.assertEqual(group.backend, "nccl")
                self.same(group.allreduce(self.late(rank + 1)), self.full(3))

        self.on_two_ranks(body)
