load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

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

plait_cc_library(
    name = "membership",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "event_log.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "event*.h",
            "test_mesh.h",
        ],
    ),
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
    testonly = True,
    hdrs = ["test_mesh.h"],
    deps = [":membership"],
)

plait_cc_test(
    name = "membership_test",
    srcs = ["membership_test.cc"],
    deps = [
        ":membership",
        ":test_mesh",
        "//third_party:gtest_main",
    ],
)

plait_cc_test(
    name = "bootstrap_test",
    srcs = ["bootstrap_test.cc"],
    deps = [
        ":membership",
        ":test_mesh",
        "//third_party:gtest_main",
    ],
)

plait_cc_test(
    name = "survivors_test",
    srcs = ["survivors_test.cc"],
    deps = [
        ":membership",
        ":test_mesh",
        "//third_party:gtest_main",
    ],
)

plait_cc_test(
    name = "event_log_test",
    srcs = ["event_log_test.cc"],
    deps = [
        ":event_log",
        "//third_party:gtest_main",
    ],
)

plait_api_test(
    name = "socket_mesh_test",
    size = "medium",
    deps = [":membership"],
)

plait_cc_test(
    name = "liveness_test",
    srcs = ["liveness_test.cc"],
    deps = [
        ":membership",
        "//third_party:gtest_main",
    ],
)

plait_api_test(
    name = "suspension_test",
)
