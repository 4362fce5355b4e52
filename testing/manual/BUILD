# What follows the manual's pages as a reader would. The tests need the CLI, so they are in
# tools/build/tests.
filegroup(
    name = "manual",
    srcs = [
        "frame.cc.in",
        "frame.py",
        "reader.sh",
        "//:manual",
    ],
    visibility = ["//tools/build/tests:__pkg__"],
)
