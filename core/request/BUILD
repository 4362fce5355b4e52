load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "request",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core/abi:boundary",
        "//core/device",
        "//core/executor",
        "//core/membership:event_log",
        "//core/operation",
    ],
)

plait_cc_test(
    name = "requests_test",
    srcs = ["requests_test.cc"],
    deps = [
        ":request",
        "//third_party:gtest_main",
    ],
)
