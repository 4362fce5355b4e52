load("//testing/harness:rules.bzl", "plait_api_test")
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

plait_api_test(
    name = "growth_test",
    srcs = [
        "growth_failures_test.cc",
        "growth_test.cc",
        "test_growth.h",
    ],
    deps = ["//testing/plugins:wrapper"],
)
