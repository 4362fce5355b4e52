load("//tools/build:cc.bzl", "plait_cc_library", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

# What the executor needs of a device.
plait_cc_library(
    name = "stream",
    srcs = ["device.cc"],
    hdrs = [
        "device.h",
        "stream.h",
    ],
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/operation",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
    ],
)

plait_component(
    name = "device",
    exclude = [
        "device.cc",
        "device.h",
        "stream.h",
    ],
    deps = [
        ":stream",
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/algorithms",
        "//core/executor",
        "//core/operation",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
        "//core/text",
        "//core/transport",
    ],
)

plait_cc_library(
    name = "test_device",
    testonly = True,
    hdrs = ["test_device.h"],
    deps = [
        ":stream",
        "//core/kernels",
    ],
)

plait_unit_test(
    name = "device_queue_test",
    deps = [
        ":device",
        ":test_device",
        "//core/transport:test_plugin",
    ],
)

plait_unit_test(
    name = "call_predictor_test",
    deps = [
        ":device",
        "//core/settings",
    ],
)
