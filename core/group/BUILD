load("//tools/build:cc.bzl", "plait_component")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "group",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/device",
        "//core/engine",
        "//core/growth",
        "//core/membership",
        "//core/net",
        "//core/net:wire",
        "//core/operation",
        "//core/os",
        "//core/progress",
        "//core/registry",
        "//core/rendezvous",
        "//core/rendezvous:launcher",
        "//core/settings",
        "//core/store",
        "//core/text",
        "//core/topology",
        "//core/transport",
    ],
)
