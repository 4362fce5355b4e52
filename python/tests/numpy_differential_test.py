"""Random calls, with a layout drawn for each array of each rank, against NumPy's own results."""

import functools
import math
import os
import random
import unittest

import numpy as np
from exporter import Exporter, UnversionedExporter
from ranks import RanksTest

FIRST_SEED = int(os.environ.get("PLAIT_TEST_SEED", "0"))
CALLS = int(os.environ.get("PLAIT_TEST_PROGRAMS", "3000"))
NUMBERS = [np.dtype(each) for each in "?bBhHiIlLefdFD"]
OTHERS = [np.dtype(each) for each in ("g", "S3", "U2", "V5", "i8,u1,f4", "i8,f8")]
UFUNCS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "average": np.add,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
}
REDUCTIONS = {
    "b": [each for each in UFUNCS if each != "average"],
    "i": list(UFUNCS),
    "u": list(UFUNCS),
    "f": ["sum", "product", "min", "max", "average"],
    "c": ["sum", "average"],
}


def reduced(op, parts, scale):
    total = functools.reduce(UFUNCS[op], parts)
    if op == "average" and total.dtype.kind in "iu":
        total = (total - np.fmod(total, len(parts))) // len(parts)
    elif op == "average":
        total = total / len(parts)
    return total if scale is None else total * scale


class Trial:
    """One call. What `shared` draws is the same on every rank, and what `own` draws is not."""

    def __init__(self, group, seed):
        self.group = group
        self.rank, self.ranks = group.rank, range(group.size)
        self.shared = random.Random(seed)
        self.own = random.Random(f"{seed} {group.rank}")
        self.data = np.random.default_rng(seed)
        self.root = self.shared.choice(self.ranks)
        self.count = self.shared.choice([0, 1, 1, 2, 6, 12, 35, 360, 9000])
        self.dtype = self.shared.choice(NUMBERS + OTHERS)
        self.is_exact = True
        self.expectations = []

    def values(self, count):
        """Floats are small whole numbers, so that the order of a reduction does not matter."""
        if self.dtype.kind in "iuV":
            raw = self.data.integers(
                0, 64 if self.dtype.names else 256, count * self.dtype.itemsize
            )
            return raw.astype(np.uint8).view(self.dtype)
        real, imaginary = self.data.integers(-3, 4, (2, count))
        return (real + 1j * imaginary if self.dtype.kind == "c" else real).astype(self.dtype)

    def lay_out(self, values):
        """An array of any shape and strides whose elements, in C order, are those."""
        shape, left = [], values.size
        for factor in self.own.choices([1, 2, 3, 5], k=self.own.randrange(3)):
            if left % factor == 0:
                shape, left = [*shape, factor], left // factor
        shape = [] if values.size == 1 and self.own.random() < 0.5 else [*shape, left]
        is_plain = self.own.random() < 0.4
        steps = [1 if is_plain else self.own.choice([1, 1, -1, 2, -3]) for _ in shape]
        axes = list(range(len(shape)))
        if not is_plain:
            self.own.shuffle(axes)
        whole = [shape[axis] * abs(steps[axis]) for axis in axes]
        offset = self.own.choice([0, 0, 1])
        memory = bytearray(math.prod(whole) * self.dtype.itemsize + offset + 1)
        array = np.ndarray(whole, self.dtype, memory, offset).transpose(np.argsort(axes))
        array = array[(*(slice(None, None, step) for step in steps), ...)]
        array[...] = values.reshape(shape)
        return array

    def export(self, array):
        if self.dtype not in NUMBERS:
            return array
        ways = [lambda each: each, memoryview, Exporter]
        return self.own.choice(ways + [UnversionedExporter] * array.flags.writeable)(array)

    def input(self, values):
        array = self.lay_out(values)
        array.flags.writeable = self.own.random() < 0.5
        self.expectations.append((array, values))
        return self.export(array)

    def output(self, expected, initial=None):
        array = self.lay_out(np.zeros_like(expected) if initial is None else initial)
        self.expectations.append((array, expected))
        return self.export(array)

    def call(self, name, *arguments, **keywords):
        if self.own.random() < 0.5:
            return getattr(self.group, name)(*arguments, **keywords)
        return getattr(self.group, "i" + name)(*arguments, **keywords).wait()

    def reduction(self):
        self.dtype = self.shared.choice(NUMBERS)
        op = self.shared.choice(REDUCTIONS[self.dtype.kind])
        scale = self.shared.choice([None, -0.5]) if self.dtype.kind in "fc" else None
        self.is_exact = op != "average" or self.dtype.kind in "iu"
        return op, scale

    def counts(self):
        """Each rank's count, and whether the call gives them."""
        if self.shared.random() < 0.5:
            return [self.count for _ in self.ranks], False
        return [self.shared.randint(0, self.count) for _ in self.ranks], True

    def join(self, blocks, counted, prefix=""):
        """The blocks in one array, and the keywords that say where they are."""
        keywords = {prefix + "counts": [len(each) for each in blocks]} if counted else {}
        if not counted or self.own.random() < 0.5:
            return np.concatenate(blocks), keywords
        pieces, offsets = [], [0 for _ in self.ranks]
        for rank in self.own.sample(self.ranks, len(blocks)):
            offsets[rank] = sum(map(len, pieces))
            pieces += [blocks[rank], np.ones(self.own.randrange(3), self.dtype)]
        return np.concatenate(pieces), keywords | {prefix + "offsets": np.array(offsets)}

    def output_of_blocks(self, blocks, counted, prefix=""):
        state = self.own.getstate()
        initial, _ = self.join([np.zeros_like(each) for each in blocks], counted)
        self.own.setstate(state)
        expected, keywords = self.join(blocks, counted, prefix)
        return self.output(expected, initial), keywords

    def allreduce(self, rooted=False):
        op, scale = self.reduction()
        parts = [self.values(self.count) for _ in self.ranks]
        own = parts[self.rank]
        gets_result = not rooted or self.rank == self.root
        expected = reduced(op, parts, scale) if gets_result else own
        if self.own.random() < 0.5:
            x, out = self.output(expected, own), None
        else:
            x, out = self.input(own), self.output(expected, None if gets_result else own)
        name, root = ("reduce", [self.root]) if rooted else ("allreduce", [])
        result = self.call(name, x, *root, op, out=out, scale=scale)
        assert result is ((x if out is None else out) if gets_result else None)

    def reduce(self):
        self.allreduce(rooted=True)

    def broadcast(self):
        values = self.values(self.count)
        x = self.input(values) if self.rank == self.root else self.output(values)
        assert self.call("broadcast", x, self.root) is x

    def allgather(self, rooted=False):
        counts, counted = self.counts()
        blocks = [self.values(count) for count in counts]
        out, keywords = None, {"counts": counts if counted else None}
        if not rooted or self.rank == self.root:
            out, keywords = self.output_of_blocks(blocks, counted)
        name, root = ("gather", [self.root]) if rooted else ("allgather", [])
        assert self.call(name, self.input(blocks[self.rank]), out, *root, **keywords) is out

    def gather(self):
        self.allgather(rooted=True)

    def scatter(self):
        counts, counted = self.counts()
        blocks = [self.values(count) for count in counts]
        whole, keywords = self.join(blocks, counted)
        x = self.input(whole) if self.rank == self.root else None
        out = self.output(blocks[self.rank])
        assert self.call("scatter", x, out, self.root, **keywords) is out

    def reduce_scatter(self):
        op, scale = self.reduction()
        counts, counted = self.counts()
        blocks = [[self.values(count) for count in counts] for _ in self.ranks]
        whole, keywords = self.join(blocks[self.rank], counted)
        out = self.output(reduced(op, [each[self.rank] for each in blocks], scale))
        x = self.input(whole)
        assert self.call("reduce_scatter", x, out, op, scale=scale, **keywords) is out

    def alltoall(self):
        counted = self.counts()[1]
        draw = functools.partial(self.shared.randint, 0 if counted else self.count, self.count)
        blocks = [[self.values(draw()) for _ in self.ranks] for _ in self.ranks]
        whole, keywords = self.join(blocks[self.rank], counted)
        out, more = self.output_of_blocks([each[self.rank] for each in blocks], counted, "out_")
        assert self.call("alltoall", self.input(whole), out, **keywords, **more) is out

    def messages(self):
        sent = [self.values(self.count) for _ in self.ranks]
        tag = self.shared.randrange(2**32)
        dest, source = ((self.rank + way * self.root) % len(sent) for way in (1, -1))
        spare = self.values(2)[: self.own.randrange(3)]
        initial = np.concatenate([np.zeros_like(sent[source]), spare])
        x = self.input(sent[self.rank])
        out = self.output(np.concatenate([sent[source], spare]), initial)
        named = None if source != self.rank and self.own.random() < 0.5 else source
        if self.own.random() < 0.5:
            status = self.group.sendrecv(x, out, dest, named, tag)
        else:
            sending = self.group.isend(x, dest, tag)
            status = self.call("recv", out, named, tag)
            sending.wait()
        assert status == (source, self.count), status

    def run(self):
        kinds = "allreduce reduce broadcast allgather gather scatter reduce_scatter alltoall"
        getattr(self, self.shared.choice([*kinds.split(), "messages"]))()
        for array, expected in self.expectations:
            assert array.dtype == expected.dtype
            if self.is_exact:
                assert np.array_equal(array.ravel(), expected), (array, expected)
            else:
                assert np.allclose(array.ravel(), expected, 4 * np.finfo(array.dtype).eps, 0)


def run_trials(group, seeds):
    for seed in seeds:
        try:
            Trial(group, seed).run()
        except Exception as error:
            raise AssertionError(f"rank {group.rank} failed PLAIT_TEST_SEED={seed}") from error


class Differential(RanksTest):
    def check(self, size, backend, calls):
        seeds = range(FIRST_SEED, FIRST_SEED + max(calls, 1))
        self.run_ranks(size, lambda group: run_trials(group, seeds), backend=backend)

    def test_three_ranks(self):
        self.check(3, "shm", CALLS)

    def test_one_rank(self):
        self.check(1, "shm", CALLS // 5)

    def test_a_backend_with_only_send_and_receive(self):
        self.check(2, "example", CALLS // 5)


if __name__ == "__main__":
    unittest.main()
