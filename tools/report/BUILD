load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "report",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//testing:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//third_party:json",
        "//tools/cli",
        "//tools/process",
    ],
)
