load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_component")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_cc_library(
    name = "wire",
    hdrs = ["wire.h"],
    deps = ["//core/text"],
)

plait_component(
    name = "net",
    exclude = ["wire.h"],
    deps = [
        ":wire",
        "//core:plugin_header",
        "//core/os",
        "//core/settings",
        "//core/text",
        "//third_party:sodium",
    ],
)

plait_api_test(
    name = "trust_test",
    deps = [
        ":net",
        ":wire",
    ],
)

plait_api_test(
    name = "secret_test",
    deps = [":net"],
)
