load("//tools/build:installed.bzl", "INSTALLED")
load("//tools/build:script.bzl", "script_binary")
load("//tools/build:tree.bzl", "installed_tree")

# testing/ is below the CLI: it may depend on tools/support, and on nothing else here.
package_group(
    name = "all_but_testing",
    packages = [
        "-//testing/...",
        "public",
    ],
)

package(default_visibility = [":all_but_testing"])

exports_files(
    [
        "bazel",
        "gpu_check",
    ],
    visibility = [":all_but_testing"],
)

installed_tree(
    name = "plait",
    files = INSTALLED,
    main = "bin/plait",
)

script_binary(
    name = "install",
    data = [":plait"],
    script = "//tools/build:install.sh",
)

genrule(
    name = "package",
    srcs = [
        "//tools/build:install.sh",
        ":plait_files",
    ],
    outs = ["plait.tar.gz"],
    cmd = """
        stage=$$(mktemp -d) script=$$PWD/$(location //tools/build:install.sh)
        (cd $(RULEDIR)/.. && bash "$$script" "$$stage/plait" >/dev/null)
        tar -C "$$stage" --sort=name --mtime=2000-01-01Z --owner=0 --group=0 --numeric-owner -czf $@ plait
        rm -r "$$stage"
    """,
)

filegroup(
    name = "plait_files",
    srcs = [":plait"],
    output_group = "tree",
)
