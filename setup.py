"""Has Bazel build the whole package: with the portable toolchain if it can, as tools/bazel says."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def bazel(*arguments: str) -> None:
    environment = {"PLAIT_PORTABLE": "auto", **os.environ, "PLAIT_PYTHON": sys.executable}
    if subprocess.call([ROOT / "tools" / "bazel", *arguments], cwd=ROOT, env=environment) != 0:
        sys.exit("plait: the build failed, for the reason above")


class BuildWithBazel(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            sys.exit("plait: it cannot be installed as editable; leave out -e")
        # //tools:wheel has built it already.
        if built := os.environ.get("PLAIT_BUILT_TREE"):
            return self.copy_package(Path(built))
        # pip's own clone is thrown away, and so should Bazel's outputs for it be.
        is_fresh = not (ROOT / "bazel-out").exists()
        try:
            bazel("build", "//python:package")
            # Not the tree in bazel-bin itself, which keeps the files of earlier builds.
            runfiles = ROOT / "bazel-bin" / "python" / "package.main.runfiles"
            self.copy_package(runfiles / "plait" / "python" / "package.tree")
        finally:
            if is_fresh and (ROOT / "bazel-out").exists():
                bazel("clean", "--expunge")

    def copy_package(self, tree: Path) -> None:
        for source in filter(Path.is_file, tree.rglob("*")):
            target = Path(self.build_lib) / source.relative_to(tree)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            target.chmod(0o755 if source.read_bytes().startswith((b"\x7fELF", b"#!")) else 0o644)


with tempfile.TemporaryDirectory() as scratch:
    setup(
        packages=[],
        # It only makes setuptools run the command above, and tag the wheel for a platform.
        ext_modules=[Extension("plait._native", [])],
        cmdclass={"build_ext": BuildWithBazel},
        options={"build": {"build_base": scratch}, "bdist_wheel": {"py_limited_api": "cp310"}},
    )
