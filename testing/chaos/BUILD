load("@plait_gloo//:found.bzl", NO_GLOO = "MISSING")
load("@plait_ucx//:found.bzl", NO_UCX = "MISSING")
load("//testing/harness:rules.bzl", "unless_missing")
load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_binary", "plait_cc_library", "plait_cc_test")

plait_cc_library(
    name = "chaos",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = TEST_COPTS,
    deps = [
        "//testing/conformance:exercise",
        "//testing/harness",
        "//third_party:gflags",
        "//tools/support:process",
    ],
)

plait_cc_binary(
    name = "driver",
    testonly = True,
    visibility = ["//testing/hosts:__pkg__"],
    deps = [":chaos"],
)

# Short runs. Flags given to `bazel run` come after these, and replace them.
[unless_missing(
    name = name + "_test",
    size = "medium",
    args = [
        "--backend=" + backend,
        "--trials=%d" % trials,
        "--healing_trials=%d" % healing_trials,
        "--patience_ms=1500",
    ],
    data = [
        "//testing/harness:sdk",
        "//testing/plugins:libplait_unisolated.so",
    ],
    env = {"PLAIT_PLUGIN_PATH": "testing/harness/sdk.tree/lib/plait:testing/plugins"} | env,
    missing = missing,
    rule = plait_cc_test,
    deps = [":chaos"],
) for name, backend, trials, healing_trials, missing, env in [
    ("example", "example", 6, 2, "", {}),
    ("gloo", "gloo", 6, 2, NO_GLOO, {}),
    ("shm", "shm", 12, 10, "", {}),
    ("shm_ucx", "shm+ucx", 6, 1, NO_UCX, {}),
    ("ucx", "ucx", 6, 2, NO_UCX, {}),
    (
        "ucx_tcp",
        "ucx",
        6,
        1,
        NO_UCX,
        {"UCX_TLS": "tcp"},
    ),
    ("unisolated", "unisolated", 6, 2, "", {}),
]]
