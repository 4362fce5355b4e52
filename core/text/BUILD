load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = [
    "//core:__subpackages__",
    "//tools:__subpackages__",
])

plait_component(
    name = "text",
    deps = ["//core:plugin_header"],
)

plait_unit_test(
    name = "text_test",
    deps = [
        ":text",
        "//testing/harness:errors",
    ],
)
