load("//testing/conformance:rules.bzl", "conformance_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_plugin")

package(default_visibility = ["//:project"])

plait_cc_library(
    name = "wrapper",
    srcs = ["//plugins/example:example.c"],
    hdrs = ["wrapper.h"],
    local_defines = ["plait_plugin_entry=example_plugin_entry"],
    visibility = [
        "//core/engine:__pkg__",
        "//core/group:__pkg__",
        "//plugins/kit:__pkg__",
        "//rpc:__pkg__",
        "//testing/devices:__pkg__",
    ],
    deps = [
        "//core:plugin_header",
        "//plugins/kit",
    ],
)

plait_cc_library(
    name = "load_shm",
    hdrs = ["load_shm.h"],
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
    name = "careless",
    srcs = ["careless.cc"],
    deps = [":wrapper"],
)

plait_cc_plugin(
    name = "faulty",
    srcs = ["faulty.cc"],
    deps = [":wrapper"],
)

plait_cc_plugin(
    name = "unisolated",
    srcs = ["unisolated.c"],
    deps = [":wrapper"],
)

# Unlike `unbuffered`, it buffers sends and can cancel.
conformance_test(
    name = "unisolated_conformance_test",
    args = [
        "--ranks=3",
        "--filter=DTH-*,RPC-5,CTX-3",
    ],
    plugin = ":libplait_unisolated.so",
)

plait_cc_plugin(
    name = "tcp",
    srcs = ["tcp.c"],
    deps = ["//plugins/kit"],
)

plait_cc_library(
    name = "tcp_entry",
    srcs = ["tcp.c"],
    local_defines = ["plait_plugin_entry=tcp_plugin_entry"],
    deps = ["//plugins/kit"],
)

exports_files(["tcp.c"])

# What TCP can get wrong, and Unix sockets cannot.
conformance_test(
    name = "tcp_conformance_test",
    args = [
        "--ranks=2,3",
        "--filter=AGE-9,DTH-4,GRP-7,PLG-12,EveryPairAndLength,REQ-9",
    ],
    plugin = ":libplait_tcp.so",
)

conformance_test(
    name = "unbuffered_conformance_test",
    args = [
        "--ranks=2,3",
        "--filter=-PRC-*",
    ],
    plugin = ":libplait_unbuffered.so",
    rpc_tests = 10,
)

conformance_test(
    name = "ordered_conformance_test",
    args = [
        "--ranks=2,5",
        "--filter=-PRC-*",
    ],
    plugin = ":libplait_ordered.so",
)

# Two levels over a backend that has no tags and cannot isolate peers.
conformance_test(
    name = "shm_ordered_conformance_test",
    args = [
        "--ranks=3",
        "--filter=-PRC-*",
    ],
    plugin = ":libplait_ordered.so",
    under_shm = True,
)
