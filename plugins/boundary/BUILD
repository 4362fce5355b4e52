load("//tools/build:cc.bzl", "plait_cc_library", "plait_unit_test")

package(default_visibility = ["//plugins:__subpackages__"])

plait_cc_library(
    name = "boundary",
    hdrs = glob(
        ["*.h"],
        exclude = ["matcher.h"],
    ),
    deps = ["//core:plugin_header"],
)

plait_cc_library(
    name = "matcher",
    hdrs = ["matcher.h"],
    deps = [
        "//core:plugin_header",
        "//plugins/kit:matcher",
    ],
)

plait_unit_test(
    name = "matcher_test",
    deps = [":matcher"],
)

exports_files(["missing.cc"])
