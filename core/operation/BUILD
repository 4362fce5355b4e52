load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_cc_library(
    name = "operation",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["traits.h"],
    ),
    deps = [
        ":traits",
        "//core:plugin_header",
        "//core/text",
    ],
)

plait_cc_library(
    name = "traits",
    hdrs = ["traits.h"],
    visibility = [
        "//core:__subpackages__",
        "//plugins/shm:__pkg__",
    ],
    deps = ["//core:plugin_header"],
)

plait_cc_test(
    name = "validate_test",
    srcs = ["validate_test.cc"],
    deps = [
        ":operation",
        "//core:plait",
        "//testing/harness:errors",
        "//third_party:gtest_main",
    ],
)
