"""How a plugin is linked, and how a program is given its plugins."""

load(":tree.bzl", "copy_file")

def plugin_attributes(deps = [], linkopts = [], additional_linker_inputs = [], **kwargs):
    """For a cc_binary that exports the entry point alone, and sees only plugin.h of Plait."""
    script = Label(":plugin.lds")
    return kwargs | {
        "additional_linker_inputs": additional_linker_inputs + [script],
        "deps": deps + [Label("//core:plugin_header")],
        "linkopts": linkopts + ["-Wl,--version-script=$(location %s)" % script],
        "linkshared": True,
    }

def _core_with_plugins_impl(ctx):
    # The core looks for plugins beside its real path, so each choice of them has its own copy.
    core = copy_file(ctx, ctx.file._core, ctx.label.name + "/libplait.so")
    links = []
    for plugin in ctx.files.plugins:
        if not plugin.basename.startswith("libplait_"):
            fail("%s is no plugin: its name must be libplait_NAME.so" % plugin.short_path)
        links.append(ctx.actions.declare_file("%s/plait/%s" % (ctx.label.name, plugin.basename)))
        ctx.actions.symlink(output = links[-1], target_file = plugin)
    runfiles = ctx.runfiles(links + ctx.files.plugins)
    runfiles = runfiles.merge_all([each[DefaultInfo].default_runfiles for each in ctx.attr.plugins])
    return [DefaultInfo(files = depset([core]), runfiles = runfiles)]

core_with_plugins = rule(
    implementation = _core_with_plugins_impl,
    attrs = {
        "plugins": attr.label_list(allow_files = [".so"]),
        "_core": attr.label(default = "//core:libplait.so", allow_single_file = True),
    },
)
