"""The installed layout, built as it is, so that a checkout runs what an installation would."""

def copy_file(ctx, source, path):
    """A copy and not a link, since programs and the core find their libraries from their real path."""
    copy = ctx.actions.declare_directory(path) if source.is_directory else ctx.actions.declare_file(path)
    ctx.actions.run_shell(inputs = [source], outputs = [copy], arguments = [source.path, copy.path], command = 'cp -rLT "$1" "$2"', mnemonic = "CopyFile")
    return copy

_SourcesInfo = provider("What a tree is made of.", fields = {"by_path": "The file for each path in the tree."})

def _installed_tree_impl(ctx):
    sources = dict(ctx.attr.base[_SourcesInfo].by_path) if ctx.attr.base else {}
    for target, destination in ctx.attr.files.items():
        for source in target.files.to_list():
            sources[destination + source.basename if destination.endswith("/") else destination] = source
    outputs = {path: copy_file(ctx, source, "%s.tree/%s" % (ctx.label.name, path)) for path, source in sources.items()}

    # Not the bare name, which for //tools:plait is also a package's directory.
    launcher = ctx.actions.declare_file(ctx.label.name + ".main")
    ctx.actions.symlink(output = launcher, target_file = outputs[ctx.attr.main], is_executable = True)
    return [
        DefaultInfo(executable = launcher, runfiles = ctx.runfiles(outputs.values())),
        OutputGroupInfo(tree = outputs.values()),
        _SourcesInfo(by_path = sources),
    ]

installed_tree = rule(
    implementation = _installed_tree_impl,
    executable = True,
    attrs = {
        "base": attr.label(providers = [_SourcesInfo], doc = "Another tree, whose files this one has too."),
        "files": attr.label_keyed_string_dict(
            allow_files = True,
            doc = "Each file's path in the tree, or its directory if that ends in a slash.",
        ),
        "main": attr.string(doc = "The path of the program that `bazel run` starts."),
    },
)
