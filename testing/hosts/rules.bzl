"""Tests that span hosts."""

load("//testing/harness:rules.bzl", "plait_shell_test")

def hosts_test(name, data = [], tags = [], **kwargs):
    plait_shell_test(
        name = name,
        size = "medium",
        data = data + ["//testing/hosts:" + file for file in ["harness.sh", "hosts.sh", "member"]],
        # It makes namespaces of its own.
        tags = tags + ["no-sandbox"],
        **kwargs
    )
