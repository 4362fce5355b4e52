// visitor ID RENDEZVOUS [stay]: joins an RPC job, calls every member, and prints their names. Then
// it leaves, or serves until it is killed.
#include <unistd.h>

#include <cstdio>

#include "plait/rpc.hpp"

int main(int count, char** words) try {
  using namespace plait::rpc;
  if (count < 3) throw std::invalid_argument("usage: visitor ID RENDEZVOUS [stay]");
  const std::string name = std::string("w") + words[1];
  const auto who = [&](const Message& /*given*/, const Reply& reply) { reply.Send(Message{name}); };
  Agent agent(name, std::stoi(words[1]),
              {.timeout = std::chrono::seconds(30), .rendezvous = words[2]}, {{{"who", who}}});
  std::string answers;
  for (const auto& each : agent.workers()) {
    answers += " " + agent.Call(each.first, "who", {}).Wait().bytes;
  }
  std::printf("%s reached%s.\n", name.c_str(), answers.c_str());
  std::fflush(stdout);
  if (count > 3) pause();
  agent.Shutdown();
} catch (const std::exception& error) {
  std::printf("%s\n", error.what());
  return 1;
}
