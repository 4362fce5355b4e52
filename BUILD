package_group(
    name = "project",
    packages = ["//..."],
)

exports_files(
    [
        ".bazelversion",
        "docs/requirements.md",
    ],
    visibility = [":project"],
)

filegroup(
    name = "manual",
    srcs = ["README.md"] + glob(["docs/*"]),
    visibility = [":project"],
)
