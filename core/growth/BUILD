load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_component(
    name = "growth",
    deps = [
        "//core:plugin_header",
        "//core/membership",
        "//core/net",
        "//core/net:wire",
        "//core/os",
        "//core/rendezvous",
        "//core/rendezvous:launcher",
        "//core/settings",
        "//core/store",
        "//core/text",
    ],
)

plait_unit_test(
    name = "numbers_test",
    deps = [":growth"],
)
