// Estimates pi by integration, loses its rank 0 on the way, and finishes with a replacement.
// Start it with `plait run -n 4 --restart=1 -- PROGRAM`.
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "plait/plait.hpp"

namespace {

constexpr int kSteps = 10;
constexpr int kSlicesPerStep = 100000;

// This rank's share of one step's slices of the area under 4 / (1 + x^2).
double Integrate(double step, const plait::Group& group) {
  constexpr double kWidth = 1.0 / (kSteps * kSlicesPerStep);
  double area = 0;
  for (int slice = group.rank(); slice < kSlicesPerStep; slice += group.size()) {
    const double x = (step * kSlicesPerStep + slice + 0.5) * kWidth;
    area += 4 / (1 + x * x) * kWidth;
  }
  return area;
}

void Work() {
  const char* restarts = std::getenv("PLAIT_RESTART_COUNT");
  const bool is_replacement = restarts != nullptr && std::string_view(restarts) != "0";
  plait::Group group = is_replacement ? plait::Group::Join() : plait::Group::Create();
  if (!is_replacement) group.Listen();
  const bool unlucky = group.rank() == 0 && !is_replacement;

  std::array<double, 2> state{};
  auto& [step, total] = state;
  for (bool changed = true; changed || step < kSteps;) {
    try {
      if (changed) {
        // Both only grow, so this gives everyone the state of the member that got furthest.
        std::array<double, 2> furthest{};
        group.Run(plait::Allreduce(state.data(), furthest.data(), 2, PLAIT_MAX));
        state = furthest;
        changed = false;
      } else if (plait::Group grown = group.Admit()) {
        group = std::move(grown);
        changed = true;
      } else {
        if (unlucky && step == 5) std::raise(SIGKILL);
        double area = Integrate(step, group);
        group.Run(plait::Allreduce(&area, &area, 1));
        state = {step + 1, total + area};
      }
    } catch (const plait::Error& error) {
      if (error.status() != PLAIT_ERROR_PEER_LOST) throw;
      group = group.Shrink();
      changed = true;
      // A long job would just go on. This one would be over before the replacement had started.
      group.Waiting(std::chrono::seconds(10));
    }
  }
  std::printf("pi is %.9f, says rank %d of %d\n", total, group.rank(), group.size());
}

}  // namespace

int main() {
  try {
    Work();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
