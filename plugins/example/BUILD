load("//testing/conformance:rules.bzl", "conformance_test")
load("//tools/build:cc.bzl", "plait_cc_plugin")

plait_cc_plugin(
    name = "example",
    srcs = ["example.c"],
    visibility = ["//visibility:public"],
    deps = ["//plugins/kit"],
)

conformance_test(
    name = "conformance_test",
    # tools/checks/release has the other levels and group sizes.
    args = ["--ranks=2,3"],
    plugin = ":libplait_example.so",
    rpc_tests = 11,
)

exports_files(
    ["example.c"],
    visibility = ["//:project"],
)
