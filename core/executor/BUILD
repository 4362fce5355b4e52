load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "executor",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/device:stream",
        "//core/operation",
        "//core/settings",
        "//core/text",
        "//core/topology",
    ],
)

plait_unit_test(
    name = "executor_test",
    deps = [
        ":executor",
        "//core/device:test_device",
        "//core/text",
    ],
)
