"""Python tests."""

load("@plait_torch//:found.bzl", "MISSING")
load("//testing/harness:rules.bzl", "unless_missing")
load("//tools/build:script.bzl", "script_test")

def python_test(name, data = [], missing = "", **kwargs):
    unless_missing(
        name = name,
        size = "medium",
        script = "run.sh",
        args = ["pytorch/tests/%s.py" % name],
        data = data + [name + ".py", "ranks.py", "//pytorch:package", "@plait_torch//:python"],
        missing = MISSING or missing,
        rule = script_test,
        **kwargs
    )
