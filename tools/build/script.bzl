"""Scripts as programs and tests. Bazel 9 has no such rules built in."""

def _script_impl(ctx):
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.symlink(output = launcher, target_file = ctx.file.script, is_executable = True)
    runfiles = ctx.runfiles([ctx.file.script] + ctx.files.data)
    runfiles = runfiles.merge_all([each[DefaultInfo].default_runfiles for each in ctx.attr.data])
    return [DefaultInfo(executable = launcher, runfiles = runfiles), RunEnvironmentInfo(ctx.attr.env)]

_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "env": attr.string_dict(),
    "script": attr.label(allow_single_file = True, mandatory = True),
}

script_binary = rule(implementation = _script_impl, executable = True, attrs = _ATTRS)
script_test = rule(implementation = _script_impl, test = True, attrs = _ATTRS)
