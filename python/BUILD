load("@plait_python//:found.bzl", "MISSING")
load("//tools/build:cc.bzl", "plait_installed_binary")
load("//tools/build:installed.bzl", "INSTALLED")
load("//tools/build:tree.bzl", "installed_tree")

TAGS = ["manual"] if MISSING else []

plait_installed_binary(
    name = "_core.abi3.so",
    srcs = glob(["csrc/*"]),
    additional_linker_inputs = ["exports.lds"],
    library_directory = "_native/lib",
    # With an RPATH, the loader also searches the interpreter's. Otherwise a conda Python would get
    # the system's libstdc++ here, and then could not import a PyTorch that needs its own.
    linkopts = [
        "-Wl,--disable-new-dtags",
        "-Wl,--version-script=$(location exports.lds)",
    ],
    linkshared = True,
    tags = TAGS,
    deps = [
        "//core:headers",
        "@plait_python//:headers",
    ],
)

# What the wheel holds. Building it needs no PyTorch.
installed_tree(
    name = "package",
    files = {file: "plait/_native/" + place for file, place in INSTALLED.items()} | {file: file for file in glob(
        ["plait/**"],
        exclude = ["**/__pycache__/**"],
    )} | {
        "_plait_startup.py": "_plait_startup.py",
        "plait.pth": "plait.pth",
        ":_core.abi3.so": "plait/",
        "//ddp:fork_copies.h": "plait/_adapter/sources/ddp/",
        "//ddp/libtorch:tensors.h": "plait/_adapter/sources/ddp/libtorch/",
        "//pytorch/csrc:sources": "plait/_adapter/sources/pytorch/csrc/",
    },
    main = "plait/_native/bin/plait",
    tags = TAGS,
    visibility = ["//tools:all_but_testing"],
)
