load("//tools/build:cc.bzl", "plait_cc_library")

# tools/checks links these into programs, with the CLI's own parser.
package(default_visibility = ["//tools:__subpackages__"])

plait_cc_library(
    name = "parsers",
    srcs = ["parsers.cc"],
    hdrs = ["parsers.h"],
    deps = [
        "//core/growth",
        "//core/membership",
        "//core/membership:event_log",
        "//core/net",
        "//core/operation",
        "//core/registry",
        "//core/rendezvous:launcher",
        "//core/store",
        "//plugins/kit:test_ranks",
        "//rpc:wire",
    ],
    alwayslink = True,
)

plait_cc_library(
    name = "seeds",
    srcs = ["seeds_test.cc"],
    deps = [
        ":parsers",
        "//third_party:gtest_main",
    ],
    alwayslink = True,
)
