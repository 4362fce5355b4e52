load("@plait_gloo//:found.bzl", "MISSING", "STATIC")
load("//plugins/boundary:rules.bzl", "optional_plugin")
load("//testing/conformance:rules.bzl", "conformance_test")
load("//testing/harness:rules.bzl", "plait_api_test", "plait_shell_test", "unless_missing")
load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "uninstalled_header",
    hdrs = ["include/gloo/common/memory.h"],
    includes = ["include"],
)

optional_plugin(
    name = "gloo",
    srcs = ["loader.cc"],
    copts = ["-DPLAIT_STATIC_GLOO"] if STATIC else [],
    data = [":gloo_engine.so"],
    missing = MISSING,
    visibility = ["//visibility:public"],
    deps = ["//plugins/boundary"],
)

optional_plugin(
    name = "engine",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "*_test.cc",
            "loader.cc",
        ],
    ),
    file = "gloo_engine.so",
    missing = MISSING,
    visibility = ["//:project"],
    deps = [
        ":uninstalled_header",
        "//plugins/boundary",
        "//plugins/boundary:matcher",
        "//plugins/kit",
        "@plait_gloo//:library",
    ],
)

unless_missing(
    name = "conformance_test",
    # tools/checks/release has the other levels and group sizes.
    args = ["--ranks=2,3"],
    missing = MISSING,
    plugin = ":libplait_gloo.so",
    rpc_tests = 11,
    rule = conformance_test,
)

unless_missing(
    name = "gloo_test",
    size = "medium",
    engines = ["gloo"],
    missing = MISSING,
    rule = plait_api_test,
    deps = ["//testing/harness:engines"],
)

unless_missing(
    name = "libtorch_test",
    size = "medium",
    data = ["@plait_pytorch//:prefix"],
    missing = MISSING,
    rule = plait_shell_test,
    tree = "//tools:plait",
)
