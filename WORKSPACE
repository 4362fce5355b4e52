workspace(name = "plait")

load("//third_party:libraries.bzl", "plait_libraries")
load("//third_party:offline_rules.bzl", "offline_rules")
load("//third_party:programs.bzl", "plait_test_programs")
load("//third_party:python.bzl", "plait_python")
load("//third_party:pytorch.bzl", "plait_pytorch")

offline_rules()

plait_libraries()

plait_test_programs()

plait_python()

plait_pytorch()
