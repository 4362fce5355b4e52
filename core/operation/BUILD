load("//tools/build:cc.bzl", "plait_cc_library", "plait_component", "plait_unit_test")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_component(
    name = "operation",
    exclude = ["traits.h"],
    deps = [
        ":traits",
        "//core:plugin_header",
        "//core/text",
    ],
)

plait_cc_library(
    name = "traits",
    hdrs = ["traits.h"],
    visibility = [
        "//core:__subpackages__",
        "//plugins/shm:__pkg__",
    ],
    deps = ["//core:plugin_header"],
)

plait_unit_test(
    name = "validate_test",
    deps = [
        ":operation",
        "//core:plait",
        "//testing/harness:errors",
    ],
)
