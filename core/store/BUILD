load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_component")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_component(
    name = "store",
    deps = [
        "//core:plugin_header",
        "//core/net",
        "//core/net:wire",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
    ],
)

plait_api_test(name = "store_test")
