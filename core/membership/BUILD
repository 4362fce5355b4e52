load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_cc_library(
    name = "membership",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = ["//core/rendezvous"],
)

plait_cc_test(
    name = "event_log_test",
    srcs = ["event_log_test.cc"],
    deps = [
        ":membership",
        "//third_party:gtest_main",
    ],
)

plait_api_test(
    name = "mesh_test",
    size = "medium",
)

plait_cc_test(
    name = "liveness_test",
    srcs = ["liveness_test.cc"],
    deps = [
        ":membership",
        "//third_party:gtest_main",
    ],
)

plait_api_test(
    name = "suspension_test",
)
