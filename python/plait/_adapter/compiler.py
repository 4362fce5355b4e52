"""`python -m plait._adapter.compiler TARGET` compiles the adapter in the current folder.

It is a process of its own, so that PyTorch's extension tools change nothing in the user's.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from plait._adapter import locations

_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fvisibility=hidden", "-pipe", "-w"]


def _compile() -> None:
    from torch.utils import cpp_extension

    # One unit, since most of each source's time would go to PyTorch's headers.
    parts = sorted(locations.SOURCES.glob("pytorch/csrc/*.cc"))
    Path("backend.cc").write_text("".join(f'#include "pytorch/csrc/{x.name}"\n' for x in parts))
    # PyTorch does not quote the linker's flags, so those must not have the paths' spaces.
    Path("plait_lib").symlink_to(locations.LIBRARIES)
    Path("torch_lib").symlink_to(cpp_extension.TORCH_LIB_PATH)
    cpp_extension.TORCH_LIB_PATH = "torch_lib"
    archives = [f"plait_lib/{archive.name}" for archive in locations.ARCHIVES]
    cpp_extension.load(
        "_C",
        [
            "backend.cc",
            *(str(locations.LIBTORCH_SOURCES / f"{x}_adapter.cc") for x in ("ddp", "rpc")),
        ],
        extra_cflags=_FLAGS,
        extra_ldflags=[*archives, "-Lplait_lib", "-lplait", "-pthread", "-Wl,--exclude-libs,ALL"],
        extra_include_paths=[str(locations.SOURCES), str(locations.INCLUDE)],
        build_directory=os.getcwd(),
    )


def main() -> None:
    # A launcher may have bound this rank to one core, while the others' cores wait for it.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        _compile()
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    # A crash of the machine must not leave half a file under the final name.
    with open("_C.so", "rb") as built:
        os.fsync(built.fileno())
    os.replace("_C.so", sys.argv[1])
    shutil.rmtree(os.getcwd(), ignore_errors=True)


if __name__ == "__main__":
    main()
