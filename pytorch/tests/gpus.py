"""The GPU that cuda_test.py runs on: this machine's, or a simulated one under the nccl plugin."""

import contextlib
import ctypes
import os
import signal
import sys
import types
import unittest

import torch
import torch.distributed as dist
from ranks import RanksTest

import plait

IS_SIMULATED = "SIMULATED_GPU" in os.environ
needs_a_real_gpu = unittest.skipIf(IS_SIMULATED, "it takes PyTorch's CUDA kernels or NCCL backend")
needs_a_simulated_gpu = unittest.skipUnless(IS_SIMULATED, "only the simulator counts its calls")


def install_imaginary_device(plugins, library="pytorch/tests/imaginary_device.so"):
    os.environ["PLAIT_PLUGIN_PATH"] = os.path.abspath(plugins)
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend("imaginary")
    module = types.ModuleType("imaginary")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 8
    torch._register_device_module("imaginary", module)


def find_gpus():
    """Returns how many there are. SIMULATED_GPU is the directory of cuda_test's runfiles."""
    if IS_SIMULATED:
        root = os.environ["SIMULATED_GPU"]
        native = f"{os.path.dirname(plait.__file__)}/_native"
        os.environ["IMAGINARY_NCCL_PLUGIN"] = f"{native}/lib/plait/libplait_nccl.so"
        install_imaginary_device(
            f"{root}/testing/devices/over_nccl", f"{root}/pytorch/tests/imaginary_device.so"
        )
        return int(os.environ.get("SIMULATED_DEVICES", 8))
    return torch.cuda.device_count() or sys.exit("PyTorch sees no GPU")


class RealGpu:
    def __init__(self, rank):
        """With too few GPUs, ranks share them. NCCL allows that only between hosts."""
        gpus = torch.cuda.device_count()
        os.environ.update(NCCL_HOSTID=f"plait-{rank // gpus}", NCCL_SOCKET_IFNAME="lo")
        self.device = torch.device("cuda", rank % gpus)
        torch.cuda.set_device(self.device)

    def keep_busy(self):
        """The current stream, for about 20 ms."""
        torch.cuda._sleep(40_000_000)

    @contextlib.contextmanager
    def stalled(self):
        """Collectives that start in the block do not end in it."""
        torch.cuda._sleep(4_000_000_000)
        yield

    def capture(self, body, waits=True):
        """Returns a function that replays `body`'s work. `waits` first waits for the device."""
        graph = torch.cuda.CUDAGraph()
        if waits:
            with torch.cuda.graph(graph):
                body()
        else:
            with torch.Stream(self.device):
                graph.capture_begin()
                body()
                graph.capture_end()
        return graph.replay

    def peak_bytes(self):
        """The most that was allocated since the last call."""
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak


class SimulatedGpu:
    """PyTorch's imaginary device. Only a plain copy runs on a stream; the rest waits for it."""

    def __init__(self, rank):
        self.device = torch.device("imaginary", rank)
        torch.accelerator.set_device_index(rank)
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._nccl = ctypes.CDLL("libnccl.so.2")

    def keep_busy(self):
        source, target = torch.empty(2, 1 << 21, device=self.device)
        for _ in range(20):
            target.copy_(source)

    @contextlib.contextmanager
    def stalled(self):
        self._nccl.SimulatedHoldKernels(1)
        try:
            yield
        finally:
            self._nccl.SimulatedHoldKernels(0)

    def capture(self, body, waits=True):
        graph, runnable = ctypes.c_void_p(), ctypes.c_void_p()
        if waits:
            torch.accelerator.synchronize()
        with torch.Stream(self.device) as stream:
            handle = ctypes.c_void_p(stream.stream_id)
            self._check(self._cuda.cuStreamBeginCapture_v2(handle, 0))
            try:
                body()
            finally:
                self._check(self._cuda.cuStreamEndCapture(handle, ctypes.byref(graph)))
        self._cuda.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, ctypes.c_uint64(0))

        def replay():
            current = ctypes.c_void_p(torch.accelerator.current_stream().stream_id)
            self._check(self._cuda.cuGraphLaunch(runnable, current))

        return replay

    def peak_bytes(self):
        return torch.ops.imaginary.take_peak_bytes()

    def counts(self):
        """Queries are this thread's, and a synchronization is made of them."""
        names = ["launches", "threads", "new events", "records", "waits", "allocations", "queries"]
        values = (ctypes.c_int * len(names))()
        self._nccl.SimulatedCounts(values)
        return dict(zip(names, values, strict=True))

    @staticmethod
    def _check(result):
        if result != 0:
            raise RuntimeError(f"simulated CUDA gave error {result}")


Gpu = SimulatedGpu if IS_SIMULATED else RealGpu


class OnGpus(RanksTest):
    def prepare(self, rank):
        self.gpu = Gpu(rank)
        self.device = self.gpu.device
        return {}

    def full(self, value, count=1000):
        return torch.full((count,), float(value)).to(self.device)

    def late(self, value):
        """A tensor that the current stream fills only after a while."""
        tensor, source = self.full(-1), self.full(value)
        self.gpu.keep_busy()
        return tensor.copy_(source)

    def warm_up(self):
        """NCCL's first call of a kind waits for the other ranks."""
        dist.all_reduce(self.full(1))
        dist.barrier()
        self.meet("warm")

    def kill_rank_1(self, rank, after=None):
        self.warm_up()
        if rank == 1:
            if after:
                self.store.wait([after])
            os.kill(os.getpid(), signal.SIGKILL)
