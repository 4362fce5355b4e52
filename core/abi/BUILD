load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "boundary",
    srcs = ["guard.cc"],
    hdrs = [
        "guard.h",
        "sized.h",
    ],
    deps = [
        "//core:plugin_header",
        "//core/os",
        "//core/text",
    ],
)

plait_cc_library(
    name = "api",
    srcs = glob(["*_api.cc"]) + ["handles.h"],
    # For abidiff, and for a debugger at the boundary.
    copts = ["-g"],
    deps = [
        "//core/abi:boundary",
        "//core/group",
        "//core/memory",
        "//core/operation:traits",
        "//core/os",
        "//core/progress",
        "//core/registry",
        "//core/store",
        "//core/threads",
    ],
    alwayslink = True,
)

plait_cc_test(
    name = "c_api_test",
    srcs = ["c_api_test.c"],
    data = ["//plugins/example:libplait_example.so"],
    deps = ["//core:plait"],
)

exports_files(
    ["c_api_test.c"],
    visibility = ["//testing/abi:__pkg__"],
)
