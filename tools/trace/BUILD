load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "trace",
    srcs = [
        "diagnosis.cc",
        "dump.cc",
        "timeline.cc",
    ],
    hdrs = ["trace.h"],
    visibility = [
        "//testing:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = ["//third_party:json"],
)

plait_api_test(
    name = "trace_test",
    deps = [":trace"],
)
