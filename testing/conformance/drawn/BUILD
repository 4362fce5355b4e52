load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library")

package(default_visibility = ["//testing/conformance:__subpackages__"])

plait_cc_library(
    name = "caller",
    srcs = ["caller.cc"],
    hdrs = ["caller.h"],
    copts = TEST_COPTS,
    deps = [
        "//testing/conformance:suite",
        "//testing/conformance/process:facts",
    ],
)

plait_cc_library(
    name = "drawn",
    srcs = ["cases.cc"],
    copts = TEST_COPTS,
    deps = [
        ":caller",
        "//testing/conformance/generator",
        "//testing/conformance/process",
    ],
    alwayslink = True,
)
