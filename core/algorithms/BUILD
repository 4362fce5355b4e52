load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "algorithms",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "simulation.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["simulation.h"],
    ),
    deps = [
        "//core/executor",
        "//core/kernels",
        "//core/operation",
        "//core/operation:traits",
        "//core/settings",
        "//core/text",
    ],
)

plait_cc_library(
    name = "simulation",
    testonly = True,
    srcs = ["simulation.cc"],
    hdrs = ["simulation.h"],
    deps = [
        ":algorithms",
        "//core/device:test_device",
        "//core/executor",
        "//core/operation",
        "//core/text",
    ],
)

plait_cc_test(
    name = "algorithms_test",
    size = "medium",
    srcs = ["algorithms_test.cc"],
    tags = ["one-thread"],
    deps = [
        ":simulation",
        "//core:plait",
        "//core/device:test_device",
        "//testing/conformance:exercise",
        "//testing/harness:errors",
        "//third_party:gtest_main",
    ],
)

plait_cc_test(
    name = "scale_test",
    size = "medium",
    srcs = ["scale_test.cc"],
    tags = ["no-sanitizer"],
    deps = [
        ":simulation",
        "//core/operation:traits",
        "//third_party:gtest_main",
    ],
)
