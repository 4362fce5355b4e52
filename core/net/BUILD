load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "net",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core/os",
        "//third_party:sodium",
    ],
)

plait_api_test(
    name = "trust_test",
    deps = [":net"],
)

plait_api_test(
    name = "secret_test",
    deps = [":net"],
)
