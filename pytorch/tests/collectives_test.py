"""Every call, on tensors of every layout. device_test runs these on an accelerator too."""

import itertools
import unittest

import torch
import torch.distributed as dist
from ranks import RanksTest, on_ranks

SIZE = 3
GAP = 77


def data(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by rank and by place."""
    values = (torch.arange(torch.Size(shape).numel()) * (rank + 2) + rank) % 7
    values = values.reshape(shape).to(dtype)
    return values * (1 + 2j) if dtype.is_complex else values


def total(*shape, dtype=torch.float32):
    return sum(data(rank, *shape, dtype=dtype) for rank in range(SIZE))


class Collectives(RanksTest):
    device = "cpu"

    def layouts(self):
        """Yields functions that place values on the device. Checks afterwards for written gaps."""
        wholes = []

        def with_gaps(values):
            wholes.append(torch.full((*values.shape, 2), GAP, dtype=values.dtype).to(self.device))
            return wholes[-1][..., 1].copy_(values)

        yield lambda values: values.clone().to(self.device)
        yield lambda values: values.t().contiguous().to(self.device, copy=True).t()
        yield with_gaps
        if self.device == "cpu":
            yield lambda values: torch._neg_view(-values)
        for whole in wholes:
            self.same(whole[..., 0], torch.full(whole.shape[:-1], GAP, dtype=whole.dtype))

    def cases(self):
        return itertools.product([torch.float32, torch.int16, torch.complex64], [False, True])

    def each(self):
        """Yields a way to place a rank's data, or zeros, and a way to make a call."""
        for dtype, is_async in self.cases():
            for place in self.layouts():

                def make(rank, *shape, place=place, dtype=dtype):
                    values = data(rank or 0, *shape, dtype=dtype)
                    return place(values if rank is not None else torch.zeros_like(values))

                def call(function, *args, is_async=is_async, **kwargs):
                    work = function(*args, **kwargs, async_op=is_async)
                    if is_async:
                        work.wait()

                yield make, call, dtype

    @on_ranks(SIZE)
    def test_broadcast_and_reductions(self, rank):
        for make, call, dtype in self.each():
            tensor = make(rank, 4, 5)
            call(dist.broadcast, tensor, 1)
            self.same(tensor, data(1, 4, 5, dtype=dtype))
            tensor = make(rank, 4, 5)
            call(dist.all_reduce, tensor)
            self.same(tensor, total(4, 5, dtype=dtype))
            tensor = make(rank, 4, 5)
            call(dist.reduce, tensor, 2)
            untouched = data(rank, 4, 5, dtype=dtype)
            self.same(tensor, total(4, 5, dtype=dtype) if rank == 2 else untouched)

    @on_ranks(SIZE)
    def test_gathers(self, rank):
        for make, call, dtype in self.each():
            everyone = torch.cat([data(each, 2, 3, dtype=dtype) for each in range(SIZE)])
            whole = make(None, 2 * SIZE, 3)
            call(dist.all_gather_single, whole, make(rank, 2, 3))
            self.same(whole, everyone)
            for rows in ([2] * SIZE, range(SIZE)):
                parts = [make(None, count, 3) for count in rows]
                call(dist.all_gather, parts, make(rank, rows[rank], 3))
                for each, part in enumerate(parts):
                    self.same(part, data(each, rows[each], 3, dtype=dtype))
            parts = [make(None, 2, 3) for _ in range(SIZE)] if rank == 1 else None
            call(dist.gather, make(rank, 2, 3), parts, 1)
            if parts:
                self.same(torch.cat([part.cpu() for part in parts]), everyone)

    @on_ranks(SIZE)
    def test_scatters(self, rank):
        for make, call, dtype in self.each():
            own = make(None, 2, 3)
            call(
                dist.scatter,
                own,
                [make(each, 2, 3) for each in range(SIZE)] if rank == 2 else None,
                2,
            )
            self.same(own, data(rank, 2, 3, dtype=dtype))
            call(dist.reduce_scatter_single, own, make(rank, 2 * SIZE, 3))
            self.same(own, total(2 * SIZE, 3, dtype=dtype).chunk(SIZE)[rank])
            for rows in ([2] * SIZE, range(SIZE)):
                own = make(None, rows[rank], 3)
                call(dist.reduce_scatter, own, [make(rank, count, 3) for count in rows])
                self.same(own, total(rows[rank], 3, dtype=dtype))

    @on_ranks(SIZE)
    def test_all_to_all(self, rank):
        # Rank 0's splits are equal, and so it gives none.
        rows = [[1, 1, 1], [1, 0, 3], [1, 2, 4]]
        gets = [row[rank] for row in rows]
        for make, call, dtype in self.each():
            sent = [
                data(each, sum(rows[each]), 2, dtype=dtype).split(rows[each])
                for each in range(SIZE)
            ]
            output = make(None, sum(gets), 2)
            splits = (gets, rows[rank]) if rank != 0 else ()
            call(dist.all_to_all_single, output, make(rank, sum(rows[rank]), 2), *splits)
            self.same(output, torch.cat([blocks[rank] for blocks in sent]))
            outputs = [make(None, count, 2) for count in gets]
            call(dist.all_to_all, outputs, [make(rank, count, 2) for count in rows[rank]])
            for each, output in enumerate(outputs):
                self.same(output, data(each, gets[each], 2, dtype=dtype))

    @on_ranks(SIZE)
    def test_send_and_receive(self, rank):
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        for make, _, dtype in self.each():
            arrived = make(None, 4, 5)
            ring = [
                dist.P2POp(dist.isend, make(rank, 4, 5), after),
                dist.P2POp(dist.irecv, arrived, before),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            self.same(arrived, data(before, 4, 5, dtype=dtype))
            sends = [dist.isend(make(tag, 4, 5), after, tag=tag) for tag in (1, 2)]
            for tag in (2, 1):
                self.assertEqual(dist.recv(arrived, before, tag=tag), before)
                self.same(arrived, data(tag, 4, 5, dtype=dtype))
            for work in sends:
                work.wait()

    @on_ranks(SIZE)
    def test_coalesced(self, rank):
        for make, _, dtype in self.each():
            tensors = [make(rank, 2, 3), make(rank, 0, 3), make(rank, 5, 1)]
            with dist._coalescing_manager():
                for tensor in tensors:
                    dist.all_reduce(tensor)
            for tensor in tensors:
                self.same(tensor, total(*tensor.shape, dtype=dtype))
            wholes = [make(None, SIZE * len(tensor), tensor.shape[1]) for tensor in tensors]
            with dist._coalescing_manager(device=tensors[0].device):
                for whole, tensor in zip(wholes, tensors, strict=True):
                    dist.all_gather_single(whole, tensor)
            with dist._coalescing_manager():
                for whole, tensor in zip(wholes, tensors, strict=True):
                    dist.reduce_scatter_single(tensor, whole)
            for tensor in tensors:
                self.same(tensor, SIZE * total(*tensor.shape, dtype=dtype))

    @on_ranks(SIZE)
    def test_in_place_and_overlapping(self, rank):
        whole = data(rank, SIZE, 4).to(self.device)
        dist.all_gather_single(whole.view(-1), whole[rank])
        gathered = torch.stack([data(each, SIZE, 4)[each] for each in range(SIZE)])
        self.same(whole, gathered)
        dist.reduce_scatter_single(whole[0], whole.view(-1))
        self.same(whole[0], SIZE * gathered[rank])
        whole = data(rank, SIZE, 4).to(self.device)
        dist.all_to_all_single(whole, whole)
        self.same(whole, torch.stack([data(each, SIZE, 4)[rank] for each in range(SIZE)]))

    @on_ranks(SIZE)
    def test_each_reduction(self, rank):
        def reduced(op, dtype):
            tensor = data(rank, 9, dtype=dtype).to(self.device)
            dist.all_reduce(tensor, op)
            return tensor

        ops = dist.ReduceOp
        a, b, c = (data(each, 9, dtype=torch.int64) for each in range(SIZE))
        expected = {
            "PRODUCT": a * b * c,
            "MIN": a.minimum(b).minimum(c),
            "MAX": a.maximum(b).maximum(c),
            "AVG": (a + b + c) // SIZE,
            "BAND": a & b & c,
            "BOR": a | b | c,
            "BXOR": a ^ b ^ c,
        }
        for name, result in expected.items():
            self.same(reduced(getattr(ops, name), torch.int64), result)
        self.same(reduced(ops.SUM, torch.bool), (a + b + c).bool())
        for dtype in (
            torch.uint8,
            torch.int8,
            torch.int32,
            torch.half,
            torch.bfloat16,
            torch.double,
        ):
            self.same(reduced(ops.SUM, dtype), (a + b + c).to(dtype))
        for factor in (rank + 0.5, torch.tensor([rank + 0.5]).to(self.device)):
            premultiplied = reduced(dist._make_nccl_premul_sum(factor), torch.float32)
            self.same(premultiplied, 0.5 * a + 1.5 * b + 2.5 * c)
        scalar = torch.tensor(2.0).to(self.device)
        wider = torch.tensor([0.25], dtype=torch.float64).to(self.device)
        dist.all_reduce(scalar, dist._make_nccl_premul_sum(wider))
        self.same(scalar, torch.tensor(0.5 * SIZE))


class OnTheHost(RanksTest):
    @on_ranks(SIZE)
    def test_sparse(self, rank):
        def sparse(each):
            rows = [1, 4, 1][: each + 1] if each != 1 else []
            values = data(each, len(rows), 2)
            return torch.sparse_coo_tensor(torch.tensor([rows], dtype=torch.long), values, (5, 2))

        tensor = sparse(rank)
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        self.assertTrue(tensor.is_sparse)
        self.same(tensor.to_dense(), sum(sparse(each).to_dense() for each in range(SIZE)))
        with self.assertRaisesRegex(dist.DistBackendError, "sparse tensor of shape"):
            dist.all_reduce(torch.ones(2 + rank).to_sparse())

    @on_ranks(SIZE)
    def test_views_that_only_pretend(self, rank):
        tensor = data(rank, 6, dtype=torch.complex64).conj()
        dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([tensor]).wait()
        self.same(tensor, total(6, dtype=torch.complex64).conj())
        whole = torch.empty(SIZE, 4)
        dist.all_gather_single(whole.view(-1), torch.tensor(float(rank)).expand(4))
        self.same(whole, torch.arange(3.0)[:, None].expand(SIZE, 4))

    @on_ranks(SIZE)
    def test_lazy_conjugation_reaches_the_group_and_other_backends_are_left_alone(self, rank):
        tensor = data(rank, 6, dtype=torch.complex64).conj()
        dist.group.WORLD.allreduce([tensor]).wait()
        self.same(tensor, total(6, dtype=torch.complex64).conj())
        whole = torch.empty(SIZE)
        negated = torch.tensor([1j * rank]).conj().imag
        dist.all_gather_single(whole, negated, dist.new_group(backend="gloo"))
        self.same(whole, -torch.arange(3.0))

    @on_ranks(SIZE)
    def test_tensors_that_autograd_guards(self, rank):
        parameter = torch.nn.Parameter(data(rank, 3, 4).t())
        with torch.inference_mode():
            inferred = data(rank, 3, 4).t()
        for tensor in (parameter, inferred):
            dist.all_reduce(tensor)
            self.same(tensor.detach(), total(3, 4).t())

    @on_ranks(SIZE)
    def test_other_types_move_as_bytes(self, rank):
        tensor = data(rank, 5).to(torch.float8_e4m3fnuz)
        dist.broadcast(tensor, 2)
        self.same(tensor.float(), data(2, 5))
        objects = [None] * SIZE
        dist.all_gather_object(objects, {"rank": "x" * rank})
        self.assertEqual(objects, [{"rank": "x" * each} for each in range(SIZE)])

    @on_ranks(SIZE)
    def test_bad_input_leaves_the_group_usable(self, rank):
        ones = torch.ones(6)
        calls = {
            "has 5 elements, but this call takes 18": lambda: dist.all_gather_single(
                torch.ones(5), ones
            ),
            "is Int on cpu but another is Float": lambda: dist.all_gather_single(
                torch.ones(18).int(), ones
            ),
            "do not share 6 rows": lambda: dist.all_to_all_single(
                ones.clone(), ones, [1, 1, 1], [2, 2, 2]
            ),
            "no sum of Float8": lambda: dist.all_reduce(ones.to(torch.float8_e5m2fnuz)),
            "bit_or does not apply to float32": lambda: dist.all_reduce(ones, dist.ReduceOp.BOR),
            "single memory location": lambda: dist.all_reduce(torch.ones(1).expand(3)),
            "the tag is -1": lambda: dist.send(ones, (rank + 1) % SIZE, tag=-1),
        }
        for cause, call in calls.items():
            with self.assertRaisesRegex((ValueError, RuntimeError), cause):
                call()
            dist.barrier()


if __name__ == "__main__":
    unittest.main()
