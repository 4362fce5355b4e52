"""Each kind of array gives the right result, or an error that says why not."""

import array
import ctypes
import mmap
import unittest
from pathlib import Path

import numpy as np
import torch
from exporter import Exporter
from ranks import RanksTest, on_ranks

import plait


def is_shared(address):
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [each[0].split("-") for each in mappings if each[1] == "rw-s"]
    return any(int(low, 16) <= address < int(high, 16) for low, high in shared)


class Accepted(RanksTest):
    @on_ranks(2)
    def test_the_standard_library(self, group):
        for code in "bBhHiIlLqQfd":
            self.assertEqual(group.allreduce(array.array(code, [1, 60])).tolist(), [2, 120])
        self.assertEqual(group.allreduce(bytearray([1 + group.rank]), "bit_or"), b"\3")
        self.assertEqual(group.allgather(b"ab", bytearray(4)), b"abab")
        self.assertEqual(group.broadcast(b"xy" if group.rank == 0 else bytearray(2)), b"xy")
        self.assertEqual(group.allgather(b"z", mmap.mmap(-1, 2))[:], b"zz")
        self.assertEqual(group.allgather(b"z", ctypes.create_string_buffer(2)).raw, b"zz")
        every_other = bytearray([1, 1, 1])
        group.allreduce(memoryview(every_other)[::2])
        self.assertEqual(list(every_other), [2, 1, 2])
        self.assertEqual(group.allreduce(ctypes.c_long(-(2**40))).value, -(2**41))
        self.assertEqual(group.allreduce((ctypes.c_float * 2 * 2)((1, 2), (3, 4)))[1][:], [6, 8])

    @on_ranks(2)
    def test_tensors(self, group):
        for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.uint16, torch.complex64):
            tensor = torch.tensor([[1, 2], [3, 4], [5, 6]]).to(dtype)
            group.allreduce(tensor[1:].T)
            self.assertEqual(tensor.tolist(), [[1, 2], [6, 8], [10, 12]])
        self.assertTrue(group.allreduce(torch.tensor(group.rank == 1)))
        self.assertEqual(group.allreduce(torch.empty(0, 3)).shape, (0, 3))
        eighths = torch.tensor([group.rank + 1.0]).to(torch.float8_e4m3fn)
        self.assertEqual(group.broadcast(eighths, 1).item(), 2)
        self.assertEqual(group.allgather(torch.ones(1).expand(2), np.zeros(4, "f")).sum(), 4)

    @on_ranks(2)
    def test_capsules(self, group):
        x = np.ones(3)
        group.allreduce(x.__dlpack__())
        group.allreduce(x.__dlpack__(max_version=(1, 0)))
        group.allreduce(Exporter(x[:1], byte_offset=16, strides=None))
        self.assertEqual(x.tolist(), [4, 4, 8])

    @on_ranks(2)
    def test_ranks_with_different_memory_orders(self, group):
        x = np.arange(6.0).reshape(2, 3).copy("CF"[group.rank])
        self.assertEqual(group.allreduce(x).tolist(), [[0, 2, 4], [6, 8, 10]])

    @on_ranks(2)
    def test_a_ranks_own_block_in_place(self, group):
        for order in "CF":
            table = np.zeros((2, 3), order=order)
            table[group.rank] = group.rank + 1
            group.allgather(table[group.rank], table)
            self.assertEqual(table.tolist(), [[1] * 3, [2] * 3])
            self.assertEqual(group.reduce_scatter(table, table[group.rank])[0], 2 * group.rank + 2)


class Refused(RanksTest):
    @on_ranks(1)
    def test_arrays(self, group):
        ones = np.ones(2)
        consumed = ones.__dlpack__()
        torch.from_dlpack(consumed)
        for reason, x in [
            ("read-only", b"ab"),
            ("read-only", np.float32(1)),
            ("read-only", Exporter(np.broadcast_to(ones, 2))),
            ("read-only", Exporter(ones, flags=2)),
            ("share memory", torch.ones(1).expand(2)),
            ("share memory", torch.ones(3).unfold(0, 2, 1)),
            ("byte order", ones.astype(">f8")),
            ("byte order", np.zeros(2, "i4,>i4")),
            ("Python objects", ones.astype(object)),
            ("Python objects", np.zeros(2, "i4,O")),
            ("Python objects", ctypes.py_object(ones)),
            ("can only be moved", np.zeros(2, [("Oscar", "f4")])),
            ("can only be moved", ones.astype(np.longdouble)),
            ("can only be moved", torch.ones(1).to(torch.float8_e5m2fnuz)),
            ("can only be moved", Exporter(ones, bits=32, lanes=2)),
            ("some fields", np.zeros(2, "f4,f4,f4")[["f0", "f2"]]),
            ("can only be moved", np.zeros(2, "f4,f4,f4")[1:]),
            ("whole bytes", Exporter(ones, bits=4)),
            (r"ndarray of datetime64\[s\].*view\(.u8", np.zeros(2, "M8[s]")),
            ("detach", torch.ones(2, requires_grad=True)),
            ("conjugate", torch.tensor([1j]).conj()),
            ("resolve_neg", torch.tensor([1j]).conj().imag),
            ("layout", torch.ones(2).to_sparse()),
            ("consumed", consumed),
        ]:
            with self.assertRaisesRegex(plait.InvalidError, reason):
                group.allreduce(x)
        for reason, x in [
            ("neither the host nor CUDA", Exporter(ones, device=10)),
            ("DLPack 2", Exporter(ones, major=2)),
        ]:
            self.assertRaisesRegex(plait.UnsupportedError, reason, group.allreduce, x)
        for x in (1.0, [1.0], "text", None):
            self.assertRaisesRegex(TypeError, f"but got {type(x).__name__}", group.allreduce, x)
        with memoryview(ones) as released:
            pass
        self.assertRaisesRegex(ValueError, "released", group.allreduce, released)
        self.assertRaisesRegex(ValueError, "complex128", group.allreduce, ones + 1j, "product")

    @on_ranks(2)
    def test_sizes_and_types(self, group):
        two, three, four = np.zeros(2), np.zeros(3), np.zeros(4)
        for reason, call in [
            ("output needs 2, but it has 3", lambda: group.allreduce(two, out=three)),
            ("output needs 4, but it has 3", lambda: group.allgather(two, three)),
            ("input needs 4, but it has 3", lambda: group.reduce_scatter(three, two)),
            ("do not divide", lambda: group.alltoall(three, three.copy())),
            ("float64 but the output is int64", lambda: group.allgather(two, four.view("l"))),
            ("one type", lambda: group.allgather(two.view("S8"), four.view("U2"))),
            ("add up to 4", lambda: group.allgather(two, three, counts=[2, 2])),
            ("end at 5", lambda: group.allgather(two, four, counts=[2, 2], offsets=[0, 3])),
            (r"counts\[.\] is 2", lambda: group.allgather(three, four, counts=[2, 2])),
            ("each of the 2 ranks", lambda: group.allgather(two, four, counts=[4])),
            ("a count is -1", lambda: group.allgather(two, four, counts=[5, -1])),
            ("counts are missing", lambda: group.allgather(two, four, offsets=[0, 2])),
            ("counts are missing", lambda: group.alltoall(four, four.copy(), counts=[2, 2])),
            ("overlap", lambda: group.alltoall(four, four)),
            ("overlap", lambda: group.allreduce(four[1:], out=four[:3])),
        ]:
            self.assertRaisesRegex(plait.InvalidError, reason, call)
        group.barrier()


class Shared(RanksTest):
    @on_ranks(2)
    def test_an_array_lives_as_long_as_a_view(self, group):
        x = plait.shared_array((3, 50_000), np.float32)
        self.assertEqual((x.shape, x.dtype, x.any()), ((3, 50_000), np.float32, False))
        address, row = x.ctypes.data, x[1]
        del x
        row += 1
        self.assertEqual(group.allreduce(row).sum(), 100_000)
        self.assertTrue(is_shared(address))
        del row
        self.assertFalse(is_shared(address))

    def test_shapes_are_read_as_numpy_reads_them(self):
        for shape in (0, 3, np.int64(2), (), [2, 0], np.array([2, 3])):
            for dtype in (float, "i4,u1", "(2,)f4"):
                np.testing.assert_array_equal(
                    plait.shared_array(shape, dtype), np.zeros(shape, dtype), strict=True
                )
        self.assertEqual(plait.shared_buffer(3), bytes(3))
        self.assertRaises(ValueError, plait.shared_array, (-2, -2))
        self.assertRaises(ValueError, plait.shared_array, 2, object)
        self.assertRaises(ValueError, plait.shared_buffer, -1)
        self.assertRaises(plait.LimitError, plait.shared_array, 1 << 55)


if __name__ == "__main__":
    unittest.main()
