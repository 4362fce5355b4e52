load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_component")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_component(
    name = "registry",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/kernels",
        "//core/memory",
        "//core/operation",
        "//core/operation:traits",
        "//core/os",
        "//core/text",
        "//core/threads",
        "//core/transport",
        "//core/transport:shm_extension",
    ],
)

plait_api_test(
    name = "registry_test",
    data = ["//core:libplait.so"],
    deps = ["//core:plugin_header"],
)
