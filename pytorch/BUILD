load("@plait_torch//:found.bzl", "MISSING")
load("//tools/build:cc.bzl", "plait_installed_binary")
load("//tools/build:tree.bzl", "installed_tree")
load(":rules.bzl", "installed_adapter")

TAGS = ["manual"] if MISSING else []

# Users get this from python/plait/_adapter. Bazel's build of it has warnings on, and is incremental.
plait_installed_binary(
    name = "_C.so",
    library_directory = "../plait/_native/lib",
    linkshared = True,
    tags = TAGS,
    deps = ["//pytorch/csrc"],
)

installed_adapter(
    name = "adapter",
    adapter = ":_C.so",
    package = "//python:package",
    tags = TAGS,
)

# The Python package as `plait build-adapter` leaves it, for tests and benchmarks.
installed_tree(
    name = "package",
    base = "//python:package",
    files = {":adapter": "plait.adapters"},
    main = "plait/_native/bin/plait",
    tags = TAGS,
    visibility = [
        "//examples:__pkg__",
        "//pytorch:__subpackages__",
        "//testing:__subpackages__",
        "//tools/build/tests:__pkg__",
    ],
)
