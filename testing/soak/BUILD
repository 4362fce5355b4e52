load("@plait_gloo//:found.bzl", NO_GLOO = "MISSING")
load("@plait_ucx//:found.bzl", NO_UCX = "MISSING")
load("//testing/harness:rules.bzl", "plait_api_test", "unless_missing")
load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library", "plait_cc_test")

plait_cc_library(
    name = "usage",
    hdrs = ["usage.h"],
    visibility = ["//:project"],
    deps = [
        "//testing/harness",
        "//third_party:gtest",
    ],
)

plait_api_test(
    name = "soak_test",
    size = "medium",
    deps = [":usage"],
)

plait_cc_library(
    name = "replacement",
    srcs = ["replacement_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":usage",
        "//testing/harness",
        "//third_party:gflags",
    ],
)

# tools/checks/release makes a thousand on each.
[unless_missing(
    name = backend + "_replacement_test",
    size = "medium",
    args = [
        "--backend=" + backend,
        "--replacements=%d" % replacements,
    ],
    data = ["//testing/harness:sdk"],
    env = {
        # Otherwise the chunks that malloc caches for a thread count as used, and slowly add up to 60 KB.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
        "PLAIT_PLUGIN_PATH": "testing/harness/sdk.tree/lib/plait",
    },
    missing = missing,
    rule = plait_cc_test,
    deps = [":replacement"],
) for backend, replacements, missing in [
    ("example", 20, ""),
    ("gloo", 20, NO_GLOO),
    ("shm", 200, ""),
    ("ucx", 20, NO_UCX),
]]
