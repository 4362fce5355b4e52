load("//tools/rules:cc.bzl", "TEST_COPTS", "plait_cc_library")

plait_cc_library(
    name = "thread_state",
    srcs = ["thread_state.cc"],
    hdrs = ["thread_state.h"],
    visibility = ["//testing/conformance:__subpackages__"],
    deps = ["//third_party:gtest"],
)

plait_cc_library(
    name = "process",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "facts.h",
            "thread_state.*",
            "usage.h",
        ],
    ),
    hdrs = [
        "facts.h",
        "usage.h",
    ],
    copts = TEST_COPTS,
    visibility = ["//testing/conformance:__subpackages__"],
    deps = [
        ":thread_state",
        "//testing/conformance:suite",
    ],
    alwayslink = True,
)
