load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "recorder",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core/operation",
        "//core/os",
        "//third_party:json",
    ],
)
