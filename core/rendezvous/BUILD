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
    # The commands that join a launcher's job read its variables as the library does.
    visibility = [
        "//core:__subpackages__",
        "//tools/support:__pkg__",
    ],
    deps = ["//core/net"],
)

plait_cc_library(
    name = "rendezvous",
    srcs = [
        "desk.cc",
        "join.cc",
        "join_protocol.h",
        "mover.cc",
    ],
    hdrs = [
        "join.h",
        "mover.h",
        "ticket.h",
    ],
    deps = [
        ":launcher",
        "//core/store",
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

plait_api_test(
    name = "join_test",
)

plait_api_test(
    name = "mover_test",
    deps = [":rendezvous"],
)

plait_api_test(
    name = "traffic_test",
    size = "medium",
    tags = ["no-sanitizer"],
)
