load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//:project"])

plait_cc_library(
    name = "errors",
    hdrs = ["errors.h"],
    deps = [
        "//core:plugin_header",
        "//third_party:gtest",
    ],
)

plait_cc_library(
    name = "harness",
    srcs = ["ranks.cc"],
    hdrs = ["ranks.h"],
    deps = [
        ":errors",
        "//core:plait",
        "//tools/process",
    ],
)

plait_cc_library(
    name = "engines",
    hdrs = ["engines.h"],
    deps = [
        ":harness",
        "//testing/conformance:exercise",
    ],
)

exports_files([
    "shell.sh",
    "skipped.sh",
])
