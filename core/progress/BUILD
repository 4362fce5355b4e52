load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "progress",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/os",
        "//core/settings",
        "//core/threads",
    ],
)

plait_unit_test(
    name = "progress_test",
    deps = [
        ":progress",
        "//core/settings",
        "//core/threads",
    ],
)
