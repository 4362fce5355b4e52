load("//tools/build:installed.bzl", "INSTALLED")
load("//tools/build:tree.bzl", "installed_tree")

# What the wheel holds. Building it needs no PyTorch.
installed_tree(
    name = "package",
    files = {file: "plait/_native/" + place for file, place in INSTALLED.items()} | {file: file for file in glob(
        ["plait/**"],
        exclude = ["**/__pycache__/**"],
    )},
    main = "plait/_native/bin/plait",
    visibility = ["//tools:all_but_testing"],
)
