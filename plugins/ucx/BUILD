load("@plait_ucx//:found.bzl", "MISSING", "ROOT")
load("//plugins/boundary:rules.bzl", "optional_plugin")
load("//testing/conformance:rules.bzl", "conformance_test")
load("//testing/harness:rules.bzl", "plait_api_test", "plait_shell_test", "unless_missing")
load("//tools/build:cc.bzl", "plait_cc_test")

optional_plugin(
    name = "ucx",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["*_test.cc"],
    ),
    copts = ["'-DPLAIT_UCX_ROOT=\"%s\"'" % ROOT],
    missing = MISSING,
    visibility = ["//visibility:public"],
    deps = [
        "//plugins/boundary",
        "//plugins/boundary:matcher",
        "//plugins/kit:matcher",
        "@plait_ucx//:library",
    ],
)

unless_missing(
    name = "conformance_test",
    # tools/checks/release has the other levels and group sizes.
    args = ["--ranks=2,3"],
    missing = MISSING,
    plugin = ":libplait_ucx.so",
    rpc_tests = 11,
    rule = conformance_test,
)

plait_cc_test(
    name = "partners_test",
    srcs = [
        "partners.h",
        "partners_test.cc",
    ],
    deps = ["//third_party:gtest_main"],
)

# The protocols that a fabric takes.
unless_missing(
    name = "as_fabric_test",
    args = [
        "--filter=P2P-*,COL-3,COL-9,DTH-*",
        "--options=as_fabric=on",
        "--ranks=3",
    ],
    env = {"UCX_TLS": "tcp"},
    missing = MISSING,
    plugin = ":libplait_ucx.so",
    rule = conformance_test,
)

unless_missing(
    name = "ucx_test",
    size = "medium",
    engines = ["ucx"],
    missing = MISSING,
    rule = plait_api_test,
    deps = [
        "//testing/harness:engines",
        "//testing/harness:matching",
    ],
)

unless_missing(
    name = "flush_test",
    size = "medium",
    engines = ["ucx"],
    missing = MISSING,
    rule = plait_api_test,
    deps = ["//testing/harness:engines"],
)

unless_missing(
    name = "versions_test",
    size = "medium",
    data = ["@plait_ucx_1_22//:prefix"],
    missing = MISSING,
    rule = plait_shell_test,
    tree = "//tools:plait",
)

# Staging delays a stopped rank's first contact until its peers have gone.
unless_missing(
    name = "late_contact_test",
    size = "small",
    args = [
        "--filter=ResumedRankCannotWriteOrdinaryBuffers",
        "--provider=$(rootpath //testing/devices:libplait_imaginary.so)",
        "--ranks=3,4,5",
    ],
    data = ["//testing/devices:libplait_imaginary.so"],
    missing = MISSING,
    plugin = ":libplait_ucx.so",
    rule = conformance_test,
)
