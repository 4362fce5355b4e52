load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "engine",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["shm_extension.h"],
    ),
    deps = [
        ":shm_extension",
        "//core/device",
        "//core/membership",
        "//core/recorder",
        "//core/registry",
    ],
)

plait_cc_library(
    name = "shm_extension",
    hdrs = ["shm_extension.h"],
    visibility = ["//plugins/shm:__pkg__"],
    deps = ["//core:plugin_header"],
)

plait_api_test(name = "alone_test")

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
    name = "transfers_test",
    size = "medium",
    srcs = [
        "leaving_test.cc",
        "scaling_test.cc",
        "two_level_test.cc",
    ],
    engines = ["mpi"],
    deps = [
        "//testing/harness:engines",
        "//testing/plugins:wrapper",
    ],
)
