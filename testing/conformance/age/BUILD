load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library")

plait_cc_library(
    name = "age",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = TEST_COPTS,
    visibility = ["//testing/conformance:__pkg__"],
    deps = [
        "//testing/conformance:suite",
        "//testing/conformance/drawn:caller",
        "//testing/conformance/generator",
        "//testing/conformance/process",
    ],
    alwayslink = True,
)
