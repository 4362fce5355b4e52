# What the CLI and the conformance suite share. Nothing else in tools/ is visible to testing/.
load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//:project"])

plait_cc_library(
    name = "accelerator",
    srcs = ["accelerator.cc"],
    hdrs = ["accelerator.h"],
    deps = ["//core:headers"],
)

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
    deps = [
        "//core:headers",
        "//core/rendezvous:launcher",
        "//core/text",
        "//third_party:gflags",
    ],
)

plait_cc_library(
    name = "process",
    srcs = [
        "child.cc",
        "job.cc",
        "labeler.h",
        "restarts.cc",
        "restarts.h",
        "signals.cc",
        "signals.h",
    ],
    hdrs = [
        "child.h",
        "job.h",
    ],
)

plait_cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    deps = [
        ":cli",
        ":process",
        "//third_party:json",
    ],
)
