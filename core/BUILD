load("//tools/build:cc.bzl", "plait_cc_binary", "plait_cc_library")

package(default_visibility = ["//core:__subpackages__"])

exports_files(
    glob(["include/plait/*"]),
    visibility = [
        "//python:__subpackages__",
        "//testing/harness:__pkg__",
        "//tools:__pkg__",
    ],
)

# A target that lists these exports them, as layering_check sees it.
filegroup(
    name = "public_headers",
    srcs = glob(["include/plait/*"]),
    visibility = ["//visibility:public"],
)

# All that a plugin sees.
plait_cc_library(
    name = "plugin_header",
    hdrs = [
        "include/plait/error.hpp",
        "include/plait/mutex.hpp",
        "include/plait/plait.h",
        "include/plait/plugin.h",
    ],
    includes = ["include"],
    visibility = ["//visibility:public"],
)

# The public API, over the shared library.
plait_cc_library(
    name = "plait",
    srcs = [":libplait.so"],
    textual_hdrs = [":public_headers"],
    visibility = ["//visibility:public"],
    deps = [":headers"],
)

# For programs that link the library in their own way.
plait_cc_library(
    name = "headers",
    hdrs = ["include/plait/plait.hpp"],
    includes = ["include"],
    textual_hdrs = [":public_headers"],
    visibility = ["//visibility:public"],
    deps = [":plugin_header"],
)

plait_cc_binary(
    name = "libplait.so",
    additional_linker_inputs = ["exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,-soname,libplait.so",
        # Its threads and exit handlers outlive any dlclose.
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = ["//core/abi:api"],
)
