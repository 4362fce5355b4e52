load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "text",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = ["//core:plugin_header"],
)

plait_cc_test(
    name = "text_test",
    srcs = ["text_test.cc"],
    deps = [
        ":text",
        "//testing/harness:errors",
        "//third_party:gtest_main",
    ],
)
