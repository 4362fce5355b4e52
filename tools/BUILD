load("//testing/harness:rules.bzl", "plait_shell_test")
load("//tools/build:script.bzl", "script_binary")
load("//tools/build:tree.bzl", "installed_tree")
load(":installed.bzl", "INSTALLED")

exports_files(
    ["gpu_check"],
    visibility = ["//:project"],
)

installed_tree(
    name = "plait",
    files = INSTALLED,
    main = "bin/plait",
    visibility = ["//visibility:public"],
)

script_binary(
    name = "install",
    data = [":plait"],
    script = "install.sh",
    visibility = ["//:project"],
)

genrule(
    name = "package",
    srcs = [
        "install.sh",
        ":plait_files",
    ],
    outs = ["plait.tar.gz"],
    cmd = """
        stage=$$(mktemp -d) script=$$PWD/$(location install.sh)
        (cd $(RULEDIR)/.. && bash "$$script" "$$stage/plait" >/dev/null)
        tar -C "$$stage" --sort=name --mtime=2000-01-01Z --owner=0 --group=0 --numeric-owner -czf $@ plait
        rm -r "$$stage"
    """,
    visibility = ["//:project"],
)

filegroup(
    name = "plait_files",
    srcs = [":plait"],
    output_group = "tree",
)

plait_shell_test(
    name = "install_test",
    size = "medium",
    data = [
        "install.sh",
        "//examples:allreduce.c",
        "//examples:survive.cc",
    ],
)

plait_shell_test(
    name = "setup/setup_test",
    data = [
        "bazel",
        "setup/setup.sh",
        "//:.bazelversion",
    ],
)
