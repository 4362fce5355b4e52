// A backend with one bug, chosen by FAULT in the environment, for testing the suite and the loader.
// Bugs in receiving strike the user's messages of 100 bytes, in odd-numbered ranks.
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "testing/plugins/wrapper.h"

namespace {

plait::testing::Wrapped wrapped;
plait_plugin plugin;
std::string_view fault;
int rank = 0;

void Complete(const plait_task* task, const plait_outcome* outcome) {
  auto* output = static_cast<char*>(task->output);
  if (rank % 2 == 1 && task->kind == PLAIT_RECV && task->channel == 0 && task->count == 100) {
    if (fault == "corrupt" || fault == "gossips") output[41] ^= 1;
    if (fault == "overrun") output[100] = 0;
    if (fault == "crash") std::raise(SIGABRT);
    if (fault == "hang") pause();
    if (fault == "exit") _exit(0);
  }
  if (fault == "overreads" && task->kind == PLAIT_SEND && task->count != 0) {
    const auto* const input = static_cast<const volatile char*>(task->input);
    [[maybe_unused]] const char beyond = input[task->count * task->element_bytes];
  }
  // Corrupts the core's own messages, which the benchmark's verification must catch.
  if (fault == "corrupt_collectives" && task->kind == PLAIT_RECV && task->count == 4096) {
    output[7] ^= 1;
  }
  wrapped.host->complete(task, outcome);
}

// As a library with its debug log on, which also loads a module once it has a peer.
void Gossip(const plait_setup* setup) {
  for (const char* name : {"PLAIT_JOB_SECRET", "CARD_API_TOKEN", "CARD_SERVER", "CARD_LANES"}) {
    if (const char* value = std::getenv(name)) std::printf("using %s\n", value);
  }
  std::printf("logging in with %s\n", setup->option_text(setup, "password"));
  if (setup->size > 1) dlopen("libresolv.so.2", RTLD_NOW);
}

plait_status Open(const plait_setup* setup, plait_transport** transport) {
  rank = setup->rank;
  if (fault == "gossips") Gossip(setup);
  if (fault == "open_fails" && rank == 1) return wrapped.host->fail(PLAIT_ERROR_SYSTEM, "no link");
  if (fault == "dies_in_open" && rank == 1) std::raise(SIGKILL);
  return wrapped.inner->open(setup, transport);
}

// Lingers at exit, as a leak checker does, and fails if the process is continued meanwhile.
void ExpectNoContinue() {
  std::signal(SIGCONT, [](int /*signal*/) { std::abort(); });
  usleep(200'000);
}

}  // namespace

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  fault = std::getenv("FAULT") != nullptr ? std::getenv("FAULT") : "";
  wrapped = plait::testing::WrapExample(host, Complete);
  plugin = *wrapped.inner;
  plugin.capabilities = PLAIT_CAPABILITY_TAGGED;
  plugin.name = "faulty";
  plugin.version = "<script>\x1b[31m&\xff";
  plugin.open = Open;
  static constexpr plait_option kPassword{sizeof(plait_option), PLAIT_OPTION_TEXT, "password"};
  static constexpr std::array<const plait_option*, 2> kOptions{&kPassword, nullptr};
  if (fault == "gossips") plugin.options = kOptions.data();
  if (fault == "other_abi") plugin.abi_major = 7;
  if (fault == "crashes_on_load") std::raise(SIGABRT);
  if (fault == "lingers") std::atexit(ExpectNoContinue);
  if (fault == "no_hardware") {
    plugin.probe = [] { return wrapped.host->fail(PLAIT_ERROR_UNAVAILABLE, "no card is fitted"); };
  }
  return &plugin;
}
