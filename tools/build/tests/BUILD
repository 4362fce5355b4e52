# Tests of the set-up and of the installed tree, and of the manual, which describes that tree.
load("@plait_torch//:found.bzl", "MISSING")
load("//testing/harness:rules.bzl", "plait_shell_test", "unless_missing")

plait_shell_test(
    name = "setup_test",
    data = [
        "//:.bazelversion",
        "//tools:bazel",
        "//tools/build:portable.sh",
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
    name = "manual_test",
    size = "medium",
    data = [
        "//examples:heal",
        "//examples:survive",
        "//testing/devices:libplait_imaginary.so",
        "//testing/manual",
        "//tools:test_package",
    ],
    tree = "//tools:plait",
)

unless_missing(
    name = "guide_test",
    size = "medium",
    data = [
        "//pytorch:package",
        "//testing/manual",
        "@plait_torch//:python",
    ],
    missing = MISSING,
    rule = plait_shell_test,
    tree = "//tools:plait",
)
