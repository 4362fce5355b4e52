load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library")

plait_cc_library(
    name = "facts",
    srcs = [
        "facts.cc",
        "thread_state.cc",
    ],
    hdrs = [
        "facts.h",
        "thread_state.h",
    ],
    visibility = ["//testing/conformance:__subpackages__"],
    deps = [
        "//third_party:gtest",
        "//tools/support:process",
    ],
)

plait_cc_library(
    name = "process",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "facts.*",
            "thread_state.*",
            "usage.h",
        ],
    ),
    hdrs = ["usage.h"],
    copts = TEST_COPTS,
    visibility = ["//testing/conformance:__subpackages__"],
    deps = [
        ":facts",
        "//testing/conformance:suite",
        "//testing/conformance/generator",
    ],
    alwayslink = True,
)
