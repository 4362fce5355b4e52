load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "topology",
    hdrs = ["topology.h"],
)

plait_cc_library(
    name = "machine",
    srcs = ["machine.cc"],
    hdrs = ["machine.h"],
    deps = [
        ":topology",
        "//third_party:hwloc",
    ],
)

plait_cc_test(
    name = "topology_test",
    srcs = ["topology_test.cc"],
    deps = [
        ":machine",
        ":topology",
        "//third_party:gtest_main",
    ],
)
