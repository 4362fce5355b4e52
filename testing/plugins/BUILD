load("//testing/conformance:rules.bzl", "conformance_test")
load("//tools/rules:cc.bzl", "plait_cc_library", "plait_cc_plugin")

package(default_visibility = ["//:project"])

plait_cc_library(
    name = "wrapper",
    srcs = ["//plugins/example:example.c"],
    hdrs = ["wrapper.h"],
    local_defines = ["plait_plugin_entry=example_plugin_entry"],
    visibility = [
        "//core/engine:__pkg__",
        "//rpc:__pkg__",
        "//testing/devices:__pkg__",
    ],
    deps = ["//core:plugin_header"],
)

[plait_cc_plugin(
    name = name,
    srcs = ["unbuffered.cc"],
    local_defines = ["PLAIT_ORDERED=%d" % ordered],
    deps = [":wrapper"],
) for name, ordered in [
    ("unbuffered", 0),
    ("ordered", 1),
]]

plait_cc_plugin(
    name = "faulty",
    srcs = ["faulty.cc"],
    deps = [":wrapper"],
)

conformance_test(
    name = "unbuffered_conformance_test",
    args = ["--ranks=2,3"],
    plugin = ":libplait_unbuffered.so",
    rpc_tests = 10,
)

conformance_test(
    name = "ordered_conformance_test",
    args = ["--ranks=2,5"],
    plugin = ":libplait_ordered.so",
)

# Two levels over a backend that has no tags and cannot isolate peers.
conformance_test(
    name = "shm_ordered_conformance_test",
    args = ["--ranks=3"],
    plugin = ":libplait_ordered.so",
    under_shm = True,
)
