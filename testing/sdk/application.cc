// An application of another workspace, for tools/checks/dependent.
#include "plait/ddp.hpp"
#include "plait/rpc.hpp"

int main() try {
  for (const char* backend : {"outside", "shm+outside"}) {
    const plait::GroupConfig alone{
        .backend = backend, .rendezvous = "tcp://127.0.0.1:0", .rank = 0, .size = 1};
    const auto world = plait::Group::Create(alone);
    plait::ddp::Reducer(world, {}).Finish();
    plait::rpc::Agent("alone", plait::Group::Create(alone), {}).Shutdown();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
