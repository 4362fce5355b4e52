load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "process",
    srcs = [
        "child.cc",
        "job.cc",
    ],
    hdrs = [
        "child.h",
        "job.h",
    ],
    visibility = [
        "//testing:__subpackages__",
        "//tools:__subpackages__",
    ],
)
