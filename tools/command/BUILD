load("//testing/harness:rules.bzl", "plait_shell_test")
load("//tools/build:cc.bzl", "plait_installed_binary")

plait_installed_binary(
    name = "command",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["*_test.cc"],
    ),
    library_directory = "../lib",
    visibility = [
        "//pytorch:__pkg__",
        "//tools:__pkg__",
    ],
    deps = [
        "//tools/accelerator",
        "//tools/bench",
        "//tools/cli",
        "//tools/process",
        "//tools/report",
        "//tools/trace",
    ],
)

plait_shell_test(
    name = "command_test",
    size = "medium",
    data = ["//testing/plugins:libplait_faulty.so"],
)
