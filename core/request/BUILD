load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "request",
    deps = [
        "//core/abi:boundary",
        "//core/device",
        "//core/executor",
        "//core/membership:event_log",
        "//core/operation",
    ],
)

plait_unit_test(
    name = "requests_test",
    # The state machine is inline, so this turns its assertions on in every build.
    copts = ["-UNDEBUG"],
    deps = [":request"],
)
