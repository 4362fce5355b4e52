load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "generator",
    srcs = [
        "covering.cc",
        "shrink.cc",
        "space.cc",
        "spec_text.cc",
        "sweep.cc",
    ],
    hdrs = glob(["*.h"]),
    visibility = ["//testing/conformance:__subpackages__"],
    deps = [
        "//testing/conformance:exercise",
        "//tools/support:cli",
    ],
)

plait_api_test(
    name = "generator_test",
    deps = [
        ":generator",
        "//testing/conformance:exercise",
        "//tools/support:cli",
    ],
)
