package(default_visibility = ["//tools:all_but_testing"])

filegroup(
    name = "cmake",
    srcs = glob(["*.cmake"]),
)

filegroup(
    name = "pkgconfig",
    srcs = glob(["*.pc"]),
)
