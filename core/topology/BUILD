load("//tools/build:cc.bzl", "plait_cc_library", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "topology",
    hdrs = ["topology.h"],
)

plait_unit_test(
    name = "topology_test",
    deps = [":topology"],
)
