load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//:project"])

MATCHER = [
    "matcher.c",
    "table.c",
]

STREAMS = [
    "collective.c",
    "connect.c",
    "failure.c",
    "frame.h",
    "group.c",
    "group.h",
    "input.c",
    "output.c",
    "sockets.c",
]

plait_cc_library(
    name = "matcher",
    srcs = MATCHER,
    hdrs = [":matcher_headers"],
    includes = ["include"],
    visibility = ["//visibility:public"],
    deps = ["//core:plugin_header"],
)

plait_cc_library(
    name = "kit",
    srcs = STREAMS,
    hdrs = ["include/plait/kit.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":matcher",
        "//core:plugin_header",
    ],
)

filegroup(
    name = "matcher_headers",
    srcs = glob(["include/plait/kit/*.h"]),
)

# For installing. kit.c includes the rest.
filegroup(
    name = "sources",
    srcs = MATCHER + STREAMS + ["kit.c"],
)

exports_files(["include/plait/kit.h"])

plait_cc_library(
    name = "test_ranks",
    hdrs = [
        "frame.h",
        "test_ranks.h",
    ],
    deps = [":kit"],
)

plait_cc_test(
    name = "kit_test",
    srcs = glob(["*_test.cc"]),
    data = [
        "//plugins/example:example.c",
        "//testing/plugins:tcp.c",
    ],
    linkopts = ["-Wl,--wrap=malloc,--wrap=calloc,--wrap=free"],
    deps = [
        ":matcher",
        ":test_ranks",
        "//core:plugin_header",
        "//testing/plugins:tcp_entry",
        "//testing/plugins:wrapper",
        "//third_party:gtest_main",
    ],
)
