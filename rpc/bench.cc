// Prints the microseconds of a one-element echo between two workers. tools/race starts it.
#include <algorithm>
#include <cstdio>

#include "plait/rpc.hpp"

int main() try {
  using namespace plait::rpc;
  using Clock = std::chrono::steady_clock;
  constexpr int kCalls = 20000;

  plait::Group group = plait::Group::Create();
  const std::string name = std::to_string(group.rank());
  const auto echo = [](Message message, const Reply& reply) { reply.Send(std::move(message)); };
  Agent agent(name, std::move(group), {{{"echo", echo}}});
  if (agent.self() == 0) {
    std::vector<double> means;
    const auto value = std::make_shared<float>();
    for (int batch = 0; batch < 9; ++batch) {
      const Clock::time_point start = Clock::now();
      for (int call = 0; call < kCalls; ++call) {
        const Future future = agent.Call(1, "echo", {.tensors = {{value, sizeof(float)}}});
        if (*static_cast<float*>(future.Wait().tensors.at(0).data.get()) != (*value)++) {
          throw std::runtime_error("the echo is wrong");
        }
      }
      means.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count() /
                      kCalls);
    }
    std::ranges::sort(means);
    std::printf("%.2f\n", means[means.size() / 2]);
  }
  agent.Shutdown();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
