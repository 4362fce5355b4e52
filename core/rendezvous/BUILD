load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "launcher",
    srcs = [
        "launcher.cc",
        "slurm.cc",
        "slurm.h",
    ],
    hdrs = ["launcher.h"],
    # The CLI's subcommands that join a launcher's job read its variables as the library does.
    visibility = [
        "//core:__subpackages__",
        "//testing/fuzz:__pkg__",
        "//tools/support:__pkg__",
    ],
    deps = [
        "//core/net",
        "//core/os",
        "//core/text",
    ],
)

plait_cc_library(
    name = "rendezvous",
    srcs = [
        "client.cc",
        "move_request.cc",
        "server.cc",
    ],
    hdrs = [
        "join.h",
        "move_request.h",
        "protocol.h",
    ],
    deps = [
        ":launcher",
        "//core/net",
        "//core/net:wire",
        "//core/operation:traits",
        "//core/os",
        "//core/settings",
        "//core/store",
        "//core/text",
    ],
)

plait_cc_test(
    name = "launcher_test",
    srcs = ["launcher_test.cc"],
    deps = [
        ":launcher",
        "//testing/harness:errors",
        "//third_party:gtest_main",
    ],
)

plait_api_test(name = "join_test")

plait_api_test(
    name = "move_request_test",
    deps = [":rendezvous"],
)

plait_api_test(
    name = "traffic_test",
    size = "medium",
    tags = ["no-sanitizer"],
    deps = ["//core:plugin_header"],
)
