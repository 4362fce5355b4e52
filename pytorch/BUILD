load("@plait_torch//:found.bzl", "MISSING")
load("//tools/build:cc.bzl", "plait_installed_binary")
load("//tools/build:tree.bzl", "installed_tree")

TAGS = ["manual"] if MISSING else []

plait_installed_binary(
    name = "_C.so",
    srcs = glob(["csrc/*"]),
    library_directory = "_native/lib",
    linkshared = True,
    tags = TAGS,
    deps = [
        "//core:headers",
        "//core:plugin_header",
        "//ddp",
        "//ddp:fork_copies",
        "//ddp/libtorch",
        "//rpc",
        "//rpc/libtorch",
        "@plait_torch//:library",
    ],
)

# The Python package with its adapter built, for tests and benchmarks.
installed_tree(
    name = "package",
    base = "//python:package",
    files = {
        ":_C.so": "plait/",
        "@plait_torch//:_built_for.py": "plait/",
    },
    main = "plait/_native/bin/plait",
    tags = TAGS,
    visibility = [
        "//examples:__pkg__",
        "//pytorch:__subpackages__",
        "//testing:__subpackages__",
        "//tools/build/tests:__pkg__",
    ],
)
