load("//tools/build:cc.bzl", "plait_cc_library", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "algorithms",
    exclude = [
        "simulation.cc",
        "simulation.h",
    ],
    deps = [
        "//core/executor",
        "//core/kernels",
        "//core/operation",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
        "//core/text",
    ],
)

plait_cc_library(
    name = "simulation",
    testonly = True,
    srcs = ["simulation.cc"],
    hdrs = ["simulation.h"],
    deps = [
        ":algorithms",
        "//core/device:test_device",
        "//core/executor",
        "//core/operation",
        "//core/text",
    ],
)

plait_unit_test(
    name = "algorithms_test",
    size = "medium",
    tags = ["one-thread"],
    deps = [
        ":simulation",
        "//core:plait",
        "//core/device:test_device",
        "//core/operation:traits",
        "//testing/conformance:exercise",
    ],
)

plait_unit_test(
    name = "scale_test",
    size = "medium",
    tags = ["no-sanitizer"],
    deps = [
        ":algorithms",
        ":simulation",
        "//core/operation:traits",
        "//core/settings",
    ],
)
