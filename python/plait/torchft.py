"""Plait as a process group of torchft's. Only this module needs torchft."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from plait import _backend
from plait._extension import native

try:
    from torchft.process_group import ProcessGroupWrapper
except ModuleNotFoundError as error:
    if error.name not in ("torchft", "torchft.process_group"):
        raise
    raise ModuleNotFoundError(
        "plait.torchft needs torchft, which is not installed", name="torchft"
    ) from None

__all__ = ["ProcessGroupPlait"]


class ProcessGroupPlait(ProcessGroupWrapper):  # type: ignore[misc]
    """Use it in place of torchft's `ProcessGroupGloo`. Each `configure` makes a new group.

    `timeout` limits `configure` and each operation. `options` chooses the plugin and its options.
    """

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), options: _backend.Options | None = None
    ) -> None:
        if not isinstance(timeout, timedelta):
            raise TypeError(f"timeout is a {type(timeout).__name__}; pass a datetime.timedelta")
        if not isinstance(options, _backend.Options | None):
            raise TypeError(f"options is a {type(options).__name__}; pass a plait.Options")
        super().__init__(timeout)
        self._options = options or _backend.Options()
        # This builds the adapter, if need be, before any quorum would wait for that.
        self._make_backend = native.Backend.create

    def getBackendName(self) -> str:
        return "torchft-plait"

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        device = _backend.chosen_device(None)
        settings = _backend.settings_for("torchft", self._options, self._timeout, device)
        settings.reconfigurable = True
        try:
            backend = self._make_backend(store, rank, world_size, settings)
        except dist.DistBackendError as error:
            if not str(error).startswith("Plait timeout error"):
                raise
            # In Gloo's words, which torchft's tests match.
            milliseconds = self._timeout // timedelta(milliseconds=1)
            raise dist.DistBackendError(
                f"configure reached its timeout after {milliseconds}ms. {error}"
            ) from None
        group = dist.ProcessGroup(store, rank, world_size)
        custom = dist.ProcessGroup.BackendType.CUSTOM
        group._set_default_backend(custom)
        for each in dist.Backend.backend_capability[_backend.NAME]:
            group._register_backend(torch.device(each), custom, backend)
        return group

    def abort(self, errored: bool = True) -> None:
        # `configure` calls this too. An abort would fail a slower rank's last collective.
        if errored:
            super().abort()
        else:
            self.shutdown()

    def shutdown(self) -> None:
        if backend := _backend.backend_of(self._pg):
            backend.leave()
        super().shutdown()

    def errored(self) -> Exception | None:
        """A wait on a device returns before its work is done, so only this can report a failure."""
        backend = _backend.backend_of(self._pg)
        failure = backend and backend.await_failure()
        return RuntimeError(f"the process group's work was aborted: {failure}") if failure else None

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)
