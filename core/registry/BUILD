load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_cc_library(
    name = "registry",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/kernels",
        "//core/memory",
        "//core/operation",
        "//core/operation:traits",
        "//core/os",
        "//core/text",
        "//core/transport",
    ],
)

plait_api_test(
    name = "registry_test",
    data = ["//core:libplait.so"],
    deps = ["//core:plugin_header"],
)
