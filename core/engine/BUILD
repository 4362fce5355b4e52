load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_component", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "engine",
    deps = [
        "//core:plugin_header",
        "//core/abi:boundary",
        "//core/algorithms",
        "//core/device",
        "//core/executor",
        "//core/membership",
        "//core/membership:event_log",
        "//core/operation",
        "//core/os",
        "//core/progress",
        "//core/recorder",
        "//core/registry",
        "//core/request",
        "//core/settings",
        "//core/text",
        "//core/transport",
    ],
)

plait_api_test(name = "fast_path_test")

plait_api_test(
    name = "device_test",
    data = [
        "//testing/devices:libplait_imaginary.so",
        "//testing/plugins:libplait_ordered.so",
    ],
    deps = ["//testing/harness:engines"],
)

plait_api_test(
    name = "lifetime_test",
    # A false alarm of g++ 12 about std::optional, under the sanitizers.
    copts = ["-Wno-maybe-uninitialized"],
)

plait_api_test(
    name = "limits_test",
    size = "medium",
    srcs = [
        "allocation_test.cc",
        "exhaustion_test.cc",
    ],
    data = [
        "//testing/devices:libplait_imaginary.so",
        "//testing/plugins:libplait_unisolated.so",
    ],
    # Its faults are all on the calling thread, so TSan would add only time.
    tags = ["one-thread"],
    deps = ["//testing/harness:engines"],
)

plait_api_test(
    name = "p2p_test",
    size = "medium",
    srcs = [
        "leaving_test.cc",
        "pending_test.cc",
        "two_level_test.cc",
    ],
    engines = ["mpi"],
    deps = [
        "//testing/harness:engines",
        "//testing/harness:matching",
        "//testing/plugins:wrapper",
    ],
)

plait_unit_test(
    name = "scheduler_test",
    deps = [
        ":engine",
        "//core/membership:test_mesh",
        "//core/transport:test_plugin",
    ],
)

plait_unit_test(
    name = "failure_policy_test",
    deps = [":engine"],
)

plait_unit_test(
    name = "engine_test",
    deps = [
        ":engine",
        "//core/membership:test_mesh",
        "//core/transport:test_plugin",
    ],
)
