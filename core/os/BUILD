load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "os",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core:plugin_header",
        "//core/settings",
        "//core/text",
    ],
)

plait_cc_test(
    name = "os_test",
    srcs = ["os_test.cc"],
    deps = [
        ":os",
        "//third_party:gtest_main",
    ],
)
