load("//tools/build:cc.bzl", "plait_cc_library")
load("//tools/build:installed.bzl", "SDK")
load("//tools/build:tree.bzl", "installed_tree")

package(default_visibility = ["//:project"])

plait_cc_library(
    name = "errors",
    hdrs = ["errors.h"],
    deps = [
        "//core:plugin_header",
        "//third_party:gtest",
    ],
)

plait_cc_library(
    name = "harness",
    srcs = ["ranks.cc"],
    hdrs = ["ranks.h"],
    textual_hdrs = ["errors.h"],
    deps = [
        ":errors",
        "//core:plait",
        "//tools/support:process",
    ],
)

plait_cc_library(
    name = "engines",
    hdrs = ["engines.h"],
    deps = [
        ":harness",
        "//testing/conformance:exercise",
        "//testing/harness:errors",
    ],
)

plait_cc_library(
    name = "matching",
    hdrs = ["matching.h"],
    deps = [":harness"],
)

# An installed tree without the CLI, which testing/ must not depend on.
installed_tree(
    name = "sdk",
    files = SDK,
    main = "libexec/plait/conformance",
)

exports_files([
    "shell.sh",
    "skipped.sh",
])
