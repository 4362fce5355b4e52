load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "cli",
    srcs = [
        "arguments.cc",
        "launched.cc",
    ],
    hdrs = [
        "arguments.h",
        "backends.h",
        "launched.h",
    ],
    visibility = [
        "//testing:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//core:headers",
        "//core/rendezvous:launcher",
        "//third_party:gflags",
    ],
)
