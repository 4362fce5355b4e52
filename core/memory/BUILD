load("//tools/build:cc.bzl", "plait_component")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "memory",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/os",
    ],
)
