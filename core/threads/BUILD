load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "threads",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/os",
        "//core/settings",
    ],
)

plait_unit_test(
    name = "threads_test",
    deps = [
        ":threads",
        "//core/os",
        "//core/settings",
    ],
)
