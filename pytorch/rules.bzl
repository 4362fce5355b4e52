"""Puts the adapter that Bazel built where the Python package looks for one."""

_PLACE = """
import shutil, sys
from plait._adapter.locations import file_name
shutil.copyfile(sys.argv[1], f"{sys.argv[2]}/{file_name()}")
"""

def _installed_adapter_impl(ctx):
    # Only the package can tell the file's name.
    folder = ctx.actions.declare_directory("plait.adapters")
    package = ctx.attr.package[OutputGroupInfo].tree
    root = "/".join([ctx.bin_dir.path, ctx.attr.package.label.package, ctx.attr.package.label.name + ".tree"])
    ctx.actions.run_shell(
        inputs = depset([ctx.file.adapter, ctx.file._python], transitive = [package]),
        outputs = [folder],
        arguments = [ctx.file._python.path, "-B", "-c", _PLACE, ctx.file.adapter.path, folder.path],
        command = 'exec "$(<"$1")" "${@:2}"',
        env = {"PYTHONPATH": root},
        mnemonic = "InstallAdapter",
    )
    return [DefaultInfo(files = depset([folder]))]

installed_adapter = rule(
    implementation = _installed_adapter_impl,
    attrs = {
        "adapter": attr.label(allow_single_file = True),
        "package": attr.label(doc = "The installed_tree of the Python package."),
        "_python": attr.label(default = "@plait_torch//:python", allow_single_file = True),
    },
)
