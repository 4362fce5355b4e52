"""Where the adapter's sources are, and where a build of them is kept."""

import hashlib
import os
import re
import sysconfig
from pathlib import Path

from plait._adapter import AdapterError

PACKAGE = Path(os.path.abspath(__file__)).parents[1]
SOURCES = PACKAGE / "_adapter" / "sources"
INCLUDE = PACKAGE / "_native" / "include"
LIBTORCH_SOURCES = PACKAGE / "_native" / "share" / "plait" / "libtorch"
LIBRARIES = PACKAGE / "_native" / "lib"
ARCHIVES = [LIBRARIES / "libplait_rpc.a", LIBRARIES / "libplait_ddp.a"]

# For `plait build-adapter`, so that every user of an installation finds it. It is outside the
# package, whose folder would otherwise outlive `pip uninstall` and still be importable.
INSTALLED = PACKAGE.with_name("plait.adapters")


def cache() -> Path:
    """The user's own folder of adapters."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("PLAIT_CACHE", "").strip() or f"{caches}/plait"
    try:
        return Path(root, "adapters").expanduser().absolute()
    except RuntimeError:
        raise AdapterError("this user has no home for Plait's cache; set PLAIT_CACHE") from None


def file_name() -> str:
    """Differs whenever Plait, PyTorch or Python differ in a way that needs another build."""
    import torch

    # Builds of one commit, such as conda's and PyPI's, have the same version and other binaries.
    libraries = [
        Path(torch.__file__).parent / "lib" / f"libtorch_{x}.so" for x in ("cpu", "python")
    ]
    python = sysconfig.get_config_var("SOABI")
    builds = [str(torch.__version__), torch.version.git_version, python]
    digest = hashlib.sha256(repr(builds + [x.stat().st_size for x in libraries]).encode())
    inputs = [PACKAGE / "_adapter" / "compiler.py", *ARCHIVES]
    for folder in (SOURCES, INCLUDE, LIBTORCH_SOURCES):
        inputs += sorted(filter(Path.is_file, folder.rglob("*")))
    for path in inputs:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    version = re.sub(r"[^\w.+]", "", torch.__version__)
    return f"torch-{version}-{python}-{digest.hexdigest()[:16]}.so"
