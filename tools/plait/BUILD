# The `plait` CLI, with a folder for each subcommand.
load("//testing/harness:rules.bzl", "plait_api_test", "plait_shell_test")
load("//testing/hosts:rules.bzl", "hosts_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_installed_binary")

package(default_visibility = ["//tools:__subpackages__"])

plait_installed_binary(
    name = "cli",
    srcs = glob(
        [
            "*.cc",
            "*.h",
            "*/*.cc",
            "*/*.h",
        ],
        exclude = [
            "bench/benchmark.*",
            "bench/device_library.h",
            "bench/distance.*",
            "bench/timing.*",
            "trace/*",
        ],
    ) + ["trace/trace.cc"],
    library_directory = "../lib",
    visibility = [
        "//python:__subpackages__",
        "//tools:__pkg__",
    ],
    deps = [
        ":benchmark",
        ":dumps",
        "//core:headers",
        "//tools/support:accelerator",
        "//tools/support:cli",
        "//tools/support:process",
        "//tools/support:report",
    ],
)

# The timing loop, which the drivers in tools/benchmarks also run on other libraries.
plait_cc_library(
    name = "benchmark",
    srcs = [
        "bench/benchmark.cc",
        "bench/distance.cc",
        "bench/timing.cc",
        "bench/timing.h",
    ],
    hdrs = [
        "bench/benchmark.h",
        "bench/device_library.h",
        "bench/distance.h",
    ],
    deps = [
        "//core:plugin_header",
        "//tools/support:accelerator",
    ],
)

plait_cc_library(
    name = "dumps",
    srcs = [
        "trace/diagnosis.cc",
        "trace/dump.cc",
        "trace/timeline.cc",
    ],
    hdrs = ["trace/trace.h"],
    deps = [
        "//core/text",
        "//third_party:json",
    ],
)

plait_cc_library(
    name = "dumps_fuzz_target",
    testonly = True,
    srcs = ["trace/fuzz_test.cc"],
    deps = [
        ":dumps",
        "//core:plugin_header",
        "//testing/fuzz:parsers",
    ],
    alwayslink = True,
)

plait_api_test(
    name = "trace_test",
    srcs = ["trace/trace_test.cc"],
    deps = [
        ":dumps",
    ],
)

[plait_shell_test(
    name = name,
    size = "medium",
    data = data,
    tree = "//tools:plait",
) for name, data in [
    (
        "cli_test",
        ["//testing/plugins:libplait_faulty.so"],
    ),
    (
        "names_test",
        ["//:manual"],
    ),
    (
        "new/templates_test",
        ["//tools:package"],
    ),
]]

hosts_test(
    name = "launchers_test",
    data = [
        "//testing/plugins:libplait_faulty.so",
        "@plait_mpich//:prefix",
        "@plait_openmpi//:prefix",
        "@plait_pytorch//:prefix",
    ],
    tree = "//tools:plait",
)
