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

# tools/bazel turns to the portable toolchain when its command line names one of the next two. So
# they are manual, and tests have a tarball of their own, from the system's toolchain.
script_binary(
    name = "wheel",
    data = ["//python:package"],
    script = "//tools/build:wheel.sh",
    tags = ["manual"],
)

[genrule(
    name = name,
    srcs = [
        "//tools/build:install.sh",
        ":plait_files",
    ],
    outs = [file],
    cmd = """
        stage=$$(mktemp -d) script=$$PWD/$(location //tools/build:install.sh)
        (cd $(RULEDIR)/.. && bash "$$script" "$$stage/plait" >/dev/null)
        tar -C "$$stage" --sort=name --mtime=2000-01-01Z --owner=0 --group=0 --numeric-owner -czf $@ plait
        rm -r "$$stage"
    """,
    tags = ["manual"],
) for name, file in [
    ("package", "plait.tar.gz"),
    ("test_package", "test_package.tar.gz"),
]]

filegroup(
    name = "plait_files",
    srcs = [":plait"],
    output_group = "tree",
)
