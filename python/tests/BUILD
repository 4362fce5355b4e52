load("@plait_torch//:found.bzl", "MISSING")
load("//plugins/nccl:missing.bzl", NO_NCCL = "MISSING")
load("//testing/harness:rules.bzl", "unless_missing")
load("//tools/build:script.bzl", "script_test")

DATA = [
    "exporter.py",
    "ranks.py",
    "//python:package",
    "@plait_torch//:python",
]

[unless_missing(
    name = name,
    size = "small",
    args = ["python/tests/%s.py" % name],
    data = DATA + [name + ".py"],
    missing = MISSING,
    rule = script_test,
    script = "run.sh",
) for name in [
    "arrays_test",
    "group_test",
    "growth_test",
    "lifetime_test",
    "numpy_differential_test",
    "package_test",
]]

unless_missing(
    name = "cuda_test",
    size = "small",
    args = ["python/tests/cuda_test.py"],
    data = DATA + [
        "cuda_test.py",
        "//testing/devices:gpu",
    ],
    env = {"LD_LIBRARY_PATH": "testing/devices"},
    missing = MISSING or NO_NCCL,
    rule = script_test,
    script = "run.sh",
)
