"""Data-parallel training, in place of torch.nn.parallel.DistributedDataParallel."""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import GradBucket
from torch._compile import _disable_dynamo
from torch.distributed.algorithms.join import Joinable, JoinHook, _JoinConfig
from torch.distributed.utils import _to_kwargs

from plait import _joining, _stand_in
from plait._backend import require_backend
from plait._extension import native
from plait._healing import Healer, Step
from plait._model import ModelTensors, tensors_in
from plait._shrinking import latest_group, shrink

__all__ = ["DistributedDataParallel", "Step", "Timings", "heal"]

_Device = int | str | torch.device
_PYTORCH_BUCKET_BYTES = 25 << 20
_NOT_IN_JOIN = _JoinConfig(enable=False, throw_on_early_termination=False, is_first_joinable=False)


@dataclasses.dataclass(frozen=True)
class Timings:
    """Seconds in one step."""

    compute: float
    """From the first gradient until the last."""
    communication: float
    """While any bucket was under way."""
    overlap: float
    """While computing and communicating at once."""


def _backend(group: dist.ProcessGroup | None) -> "native.Backend":
    return require_backend(group, '; ask for "plait"')


def _bucket_bytes(megabytes: float | None) -> int:
    if megabytes is None:
        return 0
    if not (math.isfinite(megabytes) and 0 <= megabytes < 1 << 40):
        raise ValueError(f"bucket_cap_mb is {megabytes}; give a size in MiB")
    return max(1, int(megabytes * (1 << 20)))


class _Reducer:
    """What pipeline stages and Lightning call on PyTorch's reducer, to choose a step's pass."""

    def __init__(self, model: "DistributedDataParallel") -> None:
        self._model = model

    def prepare_for_backward(self, outputs: object) -> None:
        self._model._replica().prepare_for_backward()

    def _rebuild_buckets(self) -> bool:
        return False


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Takes PyTorch's arguments, and `compression`: torch.bfloat16 or torch.float16.

    It always copes with unused parameters, and needs no flag for those or for static graphs.
    It derives from PyTorch's class since libraries unwrap a model by that, but has its own reducer.
    """

    process_group: Any
    device_ids: Any
    output_device: Any
    logger = None
    _use_python_reducer = False

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[_Device] | None = None,
        output_device: _Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: object = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: object = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        *,
        compression: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        for name, value in {
            "delay_all_reduce_named_params": delay_all_reduce_named_params,
            "param_to_hook_all_reduce": param_to_hook_all_reduce,
            "mixed_precision": mixed_precision,
            "bucket_cap_mb_list": bucket_cap_mb_list,
        }.items():
            if value is not None:
                raise NotImplementedError(f"plait.ddp does not take {name}")
        if device_mesh is not None:
            if process_group is not None or device_mesh.ndim != 1:
                raise ValueError("give either process_group or a device_mesh of one dimension")
            process_group = device_mesh.get_group()
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError("device_ids takes one device; start a process for each")

        self.module = module
        self.device_ids = device_ids
        self.output_device = output_device
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.process_group = process_group or dist.group.WORLD
        self._native: native.Replica | None = None
        self.require_backward_grad_sync = True
        if forward_sync_buffers is None:
            self.forward_sync_buffers = self._shares_buffers = broadcast_buffers is not False
        else:
            self.forward_sync_buffers, self._shares_buffers = forward_sync_buffers, True
        self.broadcast_buffers = self.forward_sync_buffers
        self._bucket_bytes = _bucket_bytes(bucket_cap_mb)
        # torch.compile splits its graph at this size, so that buckets start during the pass.
        self.bucket_bytes_cap = self._bucket_bytes or _PYTORCH_BUCKET_BYTES
        self._compression = compression
        self._earlier_steps = 0
        self._has_hook = False
        self._tensors = ModelTensors(module)
        if not self._tensors.parameters:
            raise ValueError("the model has no parameters to train")
        self.device = self._tensors.parameters[0][1].device
        self.device_type = self.device.type
        self.parameters_to_ignore = self._tensors._ignored
        replica = self._replica()
        if init_sync:
            replica.broadcast_state(self._tensors.buffers() if self._shares_buffers else [])

    def _replica(self) -> "native.Replica":
        if self._native is None:
            backend = _backend(self.process_group)
            if not backend.has_group and _stand_in.is_replacement():
                backend = _stand_in.alone(backend)
            self._native = native.Replica(
                backend,
                self._tensors.parameters,
                self._tensors.named_buffers() if self._shares_buffers else [],
                self._bucket_bytes,
                self._compression,
                self.gradient_as_bucket_view,
                self.find_unused_parameters or self.static_graph,
            )
            self._native.set_grad_sync(self.require_backward_grad_sync)
            self.process_group = self.process_group or dist.group.WORLD
        return self._native

    def _buffers_to_sync(self) -> list[torch.Tensor]:
        return self._tensors.buffers() if self.forward_sync_buffers else []

    @property
    def reducer(self) -> _Reducer:  # type: ignore[override]
        return _Reducer(self)

    @property
    def require_backward_grad_sync(self) -> bool:
        """False under `no_sync`. Accelerate and Lightning set it themselves."""
        return bool(vars(self)["require_backward_grad_sync"])

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        vars(self)["require_backward_grad_sync"] = syncs
        if self._native is not None:
            self._native.set_grad_sync(bool(syncs))

    @property
    def require_forward_param_sync(self) -> bool:
        """Whether buffers are broadcast before the next forward pass."""
        return self._native is None or self._native.param_sync()

    @require_forward_param_sync.setter
    def require_forward_param_sync(self, due: bool) -> None:
        self._replica().set_param_sync(due)

    def will_sync_module_buffers(self) -> bool:
        return self.require_forward_param_sync and bool(self._buffers_to_sync())

    def _set_static_graph(self) -> None:
        """Scripts call this for reentrant checkpointing, which always works here."""

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Lightning asks for it. `timings` has what this reducer measures."""
        return {}

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("plait.ddp takes no hook for buffers")

    def _register_builtin_comm_hook(self, comm_hook_type: object) -> NoReturn:
        raise NotImplementedError("plait.ddp has no built-in hooks; pass `compression` instead")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no hook. It joins the default group at its first training pass."""
        if self.process_group not in (None, dist.group.WORLD):
            raise RuntimeError("only a model on the default group can be copied; copy its `module`")
        return self.__dict__ | {
            "process_group": None,
            "_native": None,
            "_has_hook": False,
            "_earlier_steps": self.steps,
            "_join_config": _NOT_IN_JOIN,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Defaults for the attributes that older checkpoints lack.
        added = {
            "_earlier_steps": 0,
            "_join_config": _NOT_IN_JOIN,
            "bucket_bytes_cap": state["_bucket_bytes"] or _PYTORCH_BUCKET_BYTES,
            "device_type": state["device"].type,
            "dim": 0,
            "gradient_as_bucket_view": False,
            "parameters_to_ignore": state["_tensors"]._ignored,
            "static_graph": False,
        }
        nn.Module.__setstate__(self, added | state)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.profiler.record_function("DistributedDataParallel.forward"):
            if self.device_ids and self.device.type != "cpu":
                moved = _to_kwargs(args, kwargs, self.device, False)
                args, kwargs = (moved[0][0], moved[1][0]) if args or kwargs else (args, kwargs)
            if self._native is None and not torch.is_grad_enabled():
                return self.module(*args, **kwargs)
            first_node = self._before_forward()
            result = self._run_ddp_forward(*args, **kwargs)  # type: ignore[no-untyped-call]
            self._after_forward(first_node, result)
            return result

    @_disable_dynamo
    def _before_forward(self) -> int:
        """Returns the number of the first autograd node that the pass will make."""
        if torch.is_grad_enabled():
            self._tensors.check_parameters()
            if _stand_in.is_alone() and self.require_backward_grad_sync:
                raise RuntimeError(
                    "this process replaces a rank, and does not have the job's weights yet; "
                    "train only within the loop of plait.ddp.heal"
                )
        if self._join_config.enable:
            _joining.notify_join_context(self)
        return self._replica().before_forward(self._buffers_to_sync())

    @_disable_dynamo
    def _after_forward(self, first_node: int, result: object) -> None:
        self._replica().after_forward(first_node, tensors_in(result))

    @contextlib.contextmanager
    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
        *,
        step: Callable[[], object] | None = None,
    ) -> Iterator[None]:
        """Within it, ranks may have different numbers of batches.

        All end with the model, optimizers and schedulers of the rank that trained last. With
        `step`, only the model is copied: instead, a rank that has finished calls `step` after each
        further step of the others, with its gradients.
        """
        replica = self._replica()
        self._join_config = _NOT_IN_JOIN
        if not enable:
            replica.set_root(False)
            yield
            return
        replica.set_uneven(not divide_by_initial_world_size, throw_on_early_termination)
        # As in PyTorch, buffers follow the highest rank from here on.
        replica.set_root(True)
        try:
            yield
            _joining.finish(self, step)
        finally:
            replica.set_uneven(False, False)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For PyTorch's `Join`, under which a forward pass must have one backward pass."""
        self._replica().set_root(False)
        self._replica().set_uneven(not kwargs.get("divide_by_initial_world_size", True), False)
        return _joining.ModelJoinHook(self)

    def register_comm_hook(
        self, state: object, hook: Callable[[Any, GradBucket], torch.futures.Future[Any]]
    ) -> None:
        """As in PyTorch, whose own hooks work. Sparse gradients bypass it."""
        if not callable(hook):
            raise TypeError("the hook must be callable")
        if self._has_hook:
            raise RuntimeError("the model has a hook already")

        def start(bucket: GradBucket) -> Callable[[], None]:
            gradients = bucket.buffer()
            future = hook(state, bucket)
            if not isinstance(future, torch.Future):
                raise TypeError(f"the hook returned a {type(future).__name__}, not a Future")

            def finish() -> None:
                result = tensors_in(future.wait())
                if [each.shape for each in result] != [gradients.shape]:
                    raise ValueError("the hook's result must be one tensor of its bucket's shape")
                gradients.copy_(result[0])

            return finish

        self._replica().set_hook(start)
        self._has_hook = True

    def recover(self) -> bool:
        """After a failure, the survivors shrink `process_group`, and agree on the last whole step.

        Returns True if that is the one whose backward pass failed here. Its gradients are then in
        place after all, and the optimizer has yet to apply them. Otherwise there are no gradients.
        """
        self._replica().require_recoverable()
        # Another model on the same group may have shrunk it already.
        self.process_group = latest_group(self.process_group or dist.group.WORLD)
        if self._replica().is_on(backend := _backend(self.process_group)):
            self.process_group = shrink(self.process_group, backend, self.device)
        return self._replica().recover(_backend(self.process_group))

    @property
    def steps(self) -> int:
        """How many whole steps there have been. Set it when resuming from a checkpoint."""
        return self._earlier_steps + (self._native.steps() if self._native else 0)

    @steps.setter
    def steps(self, count: int) -> None:
        if operator.index(count) < 0:
            raise ValueError(f"steps is {count}; give the number of steps that have been taken")
        self._earlier_steps += operator.index(count) - self.steps

    @property
    def timings(self) -> Timings:
        """The timings of the last step."""
        times = self._native.timings() if self._native else (0, 0, 0)
        return Timings(*(nanoseconds * 1e-9 for nanoseconds in times))


def heal(
    *state: object, steps: int, start: int = 0, min_size: int = 1, rendezvous: str = ""
) -> Iterator[Step]:
    """Counts the steps of a loop that goes on when ranks are lost, and takes in their replacements.

        for step in heal(model, optimizer, scheduler, steps=1000):
            with step:
                train_on(batches[step.number][step.rank :: step.size])

    `state` is all that a newcomer needs from the others: the model, and any dicts and objects with
    `state_dict` and `load_state_dict`. `start` is the first step of a job that resumes from a
    checkpoint. Training pauses while there are fewer than `min_size` ranks. `rendezvous` is where
    newcomers find the job, as for plait.Group; by default, where the launcher says.
    """
    # torch.compile wraps a model.
    state = tuple(getattr(each, "_orig_mod", each) for each in state)
    models = [each for each in state if isinstance(each, DistributedDataParallel)]
    return Healer(state, models, steps, start, min_size, rendezvous).run()
