load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "os",
    deps = [
        "//core:plugin_header",
        "//core/settings",
        "//core/text",
    ],
)

plait_unit_test(
    name = "os_test",
    deps = [":os"],
)
