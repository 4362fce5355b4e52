"""CUDA arrays, on the simulated driver, whose memory faults if the host touches it."""

import ctypes
import unittest

import numpy as np
from exporter import Exporter
from ranks import RanksTest, on_ranks

import plait

CUDA = 2
driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


class CudaArray(Exporter):
    def __init__(self, values, device):
        values = np.asarray(values, np.float32)
        context, self.memory = ctypes.c_void_p(), ctypes.c_void_p()
        self.bytes = ctypes.c_size_t(values.nbytes)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemAlloc_v2", ctypes.byref(self.memory), self.bytes)
        call("cuMemcpyAsync", self.memory, values.ctypes, self.bytes, None)
        super().__init__(values, data=self.memory, device=CUDA, device_id=device)

    def tolist(self):
        """On another stream than Plait's."""
        stream, values = ctypes.c_void_p(), np.empty_like(self.array)
        call("cuStreamCreate", ctypes.byref(stream), 1)
        call("cuMemcpyAsync", values.ctypes, self.memory, self.bytes, stream)
        return values.tolist()


class Cuda(RanksTest):
    def check_operations(self, group):
        rank, peer = group.rank, 1 - group.rank
        x, out = CudaArray([rank, 2], rank), CudaArray([0] * 4, rank)
        self.assertEqual(group.allgather(x, out).tolist(), [0, 2, 1, 2])
        self.assertEqual(group.iallreduce(out).wait().tolist(), [0, 4, 2, 4])
        got = CudaArray([9, 9], rank)
        self.assertEqual(group.sendrecv(x, got, peer, peer), (peer, 2))
        self.assertEqual(got.tolist(), [peer, 2])
        self.assertEqual(group.broadcast(x, 1).tolist(), [1, 2])
        group.barrier()

    def test_on_the_device_and_staged(self):
        for backend in ("auto", "nccl", "shm"):
            with self.subTest(backend):
                self.run_ranks(2, self.check_operations, backend=backend)

    @on_ranks(1)
    def test_what_is_refused(self, group):
        x = CudaArray([1, 2], 0)
        for reason, refused in [
            ("different devices", lambda: group.allreduce(x, out=np.zeros(2, "f"))),
            ("not contiguous", lambda: group.allreduce(CudaArray(np.ones((2, 2)).T, 0))),
            ("pass the array", lambda: group.allreduce(x.__dlpack__(max_version=(1, 0)))),
        ]:
            self.assertRaisesRegex(plait.InvalidError, reason, refused)


if __name__ == "__main__":
    unittest.main()
