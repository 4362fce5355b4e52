load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test", "plait_component")

package(default_visibility = [
    "//core:__subpackages__",
    "//testing/fuzz:__pkg__",
])

plait_cc_library(
    name = "event_log",
    srcs = ["event_log.cc"],
    hdrs = [
        "event.h",
        "event_log.h",
    ],
    deps = [
        "//core:plugin_header",
        "//core/net:wire",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
        "//core/text",
    ],
)

plait_component(
    name = "membership",
    exclude = [
        "event_log.cc",
        "event*.h",
    ],
    deps = [
        ":event_log",
        "//core:plugin_header",
        "//core/net",
        "//core/net:wire",
        "//core/os",
        "//core/rendezvous",
        "//core/settings",
        "//core/text",
    ],
)

plait_cc_library(
    name = "test_mesh",
    hdrs = ["test_mesh.h"],
    deps = [
        ":membership",
        "//third_party:gtest",
    ],
)

[plait_cc_test(
    name = part + "_test",
    srcs = [part + "_test.cc"],
    deps = [
        ":event_log",
        ":membership",
        ":test_mesh",
        "//third_party:gtest_main",
    ],
) for part in ("bootstrap", "call_votes", "event_log", "liveness", "membership", "survivors")]

plait_api_test(
    name = "socket_mesh_test",
    size = "medium",
    deps = [":membership"],
)

plait_api_test(name = "suspension_test")
