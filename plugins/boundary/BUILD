load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//plugins:__subpackages__"])

plait_cc_library(
    name = "boundary",
    hdrs = glob(["*.h"]),
    deps = ["//core:plugin_header"],
)

exports_files(["missing.cc"])
