load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/rules:cc.bzl", "plait_cc_library")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "engine",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//core/device",
        "//core/health",
        "//core/recorder",
        "//core/registry",
    ],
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
