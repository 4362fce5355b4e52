load("//tools/build:cc.bzl", "plait_cc_library", "plait_component")

package(default_visibility = ["//core:__subpackages__"])

plait_component(
    name = "transport",
    exclude = ["shm_extension.h"],
    deps = [
        ":shm_extension",
        "//core:plugin_header",
        "//core/operation",
        "//core/operation:traits",
        "//core/settings",
        "//core/text",
        "//core/topology",
    ],
)

plait_cc_library(
    name = "shm_extension",
    hdrs = ["shm_extension.h"],
    visibility = [
        "//core:__subpackages__",
        "//plugins/shm:__pkg__",
    ],
    deps = ["//core:plugin_header"],
)

plait_cc_library(
    name = "test_plugin",
    testonly = True,
    hdrs = ["test_plugin.h"],
    deps = [
        ":transport",
        "//core/operation",
    ],
)
