load("//tools/build:cc.bzl", "plait_component")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "recorder",
    deps = [
        "//core/operation",
        "//core/os",
        "//third_party:json",
    ],
)
