load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_unit_test")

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
        "launcher_pipe.cc",
        "move_request.cc",
        "server.cc",
    ],
    hdrs = [
        "join.h",
        "launcher_pipe.h",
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

plait_unit_test(
    name = "launcher_test",
    deps = [
        ":launcher",
        "//testing/harness:errors",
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
