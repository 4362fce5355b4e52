load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "executor",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/device:stream",
        "//core/operation",
        "//core/settings",
        "//core/text",
        "//core/topology",
    ],
)

plait_cc_test(
    name = "executor_test",
    srcs = ["executor_test.cc"],
    deps = [
        ":executor",
        "//core/device:test_device",
        "//core/text",
        "//third_party:gtest_main",
    ],
)
