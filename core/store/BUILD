load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_cc_library(
    name = "store",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core:plugin_header",
        "//core/net",
        "//core/net:wire",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
    ],
)

plait_api_test(name = "store_test")
