load("//testing/conformance:rules.bzl", "conformance_test")
load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library", "plait_cc_plugin", "plait_cc_test")

DEPS = [
    "//core/transport:shm_extension",
    "//core/operation:traits",
    "//plugins/boundary",
    "//plugins/boundary:matcher",
    "//plugins/kit:matcher",
]

plait_cc_plugin(
    name = "shm",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["*test*"],
    ),
    visibility = ["//visibility:public"],
    deps = DEPS + ["//third_party:hwloc"],
)

conformance_test(
    name = "conformance_test",
    level = "quick",
    plugin = ":libplait_shm.so",
    rpc_tests = 11,
    tags = ["long-under-sanitizers"],
)

# On one host auto is shm, so this leaves out the long tests of data that the run above has.
conformance_test(
    name = "auto_conformance_test",
    args = [
        "--filter=COL-1,DIS-*,DTH-1,GRP-1,GRP-2,P2P-10,REC-1",
        "--ranks=2,3",
    ],
    backend = "auto",
    plugin = ":libplait_shm.so",
)

# The routes that the default options do not take.
conformance_test(
    name = "options_conformance_test",
    args = [
        "--filter=COL-3,COL-9,COL-12,DTH-2,EDG-3,P2P-1,P2P-7,SIL-3",
        "--options=cma=on,cma_bytes=1,inline_bytes=0,lane_bytes=4160,spin_us=0",
        "--ranks=2,3",
    ],
    plugin = ":libplait_shm.so",
)

# Nine ranks form a tree. These are the tests of what its relays could hide or hold up.
conformance_test(
    name = "tree_conformance_test",
    args = [
        "--filter=COL-1,DIS-1,DTH-1,SIL-1",
        "--ranks=9",
    ],
    plugin = ":libplait_shm.so",
    tags = ["no-sanitizer"],
)

plait_api_test(
    name = "shm_test",
    size = "medium",
    deps = ["//testing/conformance:exercise"],
)

plait_api_test(
    name = "going_ahead_test",
    deps = [
        "//testing/conformance:exercise",
    ],
)

# The real protocols, with a test's atomics and without the sources that reach the operating system.
plait_cc_library(
    name = "in_one_process",
    testonly = True,
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*test*",
            "attach.cc",
            "machine.cc",
            "peer_memory.cc",
            "placement.cc",
        ],
    ) + ["test_host.cc"],
    hdrs = glob(["*.h"]),
    copts = ["-O1"] + TEST_COPTS,
    defines = ["PLAIT_SHM_MEMORY_MODEL"],
    deps = DEPS + ["//core:plugin_header"],
)

plait_cc_test(
    name = "memory_order_test",
    size = "medium",
    srcs = [
        "memory_order_test.cc",
        "test_memory_model.cc",
    ],
    deps = [
        ":in_one_process",
        "//core:plugin_header",
        "//core/operation:traits",
        "//third_party:gtest_main",
    ],
)

plait_cc_test(
    name = "many_cores_test",
    size = "medium",
    srcs = [
        "machine.cc",
        "many_cores_test.cc",
        "test_caches.cc",
    ],
    linkopts = ["-Wl,--wrap=memcpy"],
    tags = ["no-sanitizer"],
    deps = [
        ":in_one_process",
        "//core:plait",
        "//core/kernels",
        "//testing/conformance:exercise",
        "//third_party:gtest_main",
        "//third_party:hwloc",
    ],
)

plait_cc_test(
    name = "attach_test",
    srcs = [
        "atomic.h",
        "attach.cc",
        "attach.h",
        "attach_test.cc",
        "copy.h",
        "layout.h",
        "placement.h",
        "system.h",
        "tree.h",
    ],
    # The sandbox has only one user.
    tags = ["no-sandbox"],
    deps = [
        "//core:plugin_header",
        "//core/transport:shm_extension",
        "//plugins/boundary",
        "//third_party:gtest_main",
    ],
)
