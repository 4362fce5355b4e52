# Tests of the set-up and of the installed tree, and of the manual, which describes that tree.
load("@plait_torch//:found.bzl", "MISSING")
load("//testing/harness:rules.bzl", "plait_shell_test", "unless_missing")

plait_shell_test(
    name = "setup_test",
    data = [
        "//:.bazelversion",
        "//tools:bazel",
        "//tools/build:setup.sh",
    ],
)

plait_shell_test(
    name = "install_test",
    size = "medium",
    data = [
        "//examples:allreduce.c",
        "//examples:survive.cc",
        "//tools/build:install.sh",
    ],
    tree = "//tools:plait",
)

plait_shell_test(
    name = "manual/manual_test",
    size = "medium",
    data = [
        "manual/frame.cc.in",
        "manual/reader.sh",
        "//:manual",
        "//examples:survive",
        "//testing/devices:libplait_imaginary.so",
        "//tools:package",
    ],
    tree = "//tools:plait",
)

unless_missing(
    name = "manual/guide_test",
    size = "medium",
    data = [
        "manual/frame.py",
        "manual/reader.sh",
        "//:manual",
        "//pytorch:package",
        "@plait_torch//:python",
    ],
    missing = MISSING,
    rule = plait_shell_test,
    tree = "//tools:plait",
)
