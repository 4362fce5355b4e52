load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "progress",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/os",
        "//core/settings",
    ],
)

plait_cc_test(
    name = "progress_test",
    srcs = ["progress_test.cc"],
    deps = [
        ":progress",
        "//third_party:gtest_main",
    ],
)
