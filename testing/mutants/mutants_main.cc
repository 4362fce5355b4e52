// What power.py needs of the mutants' definitions.
#include <cstdio>
#include <stdexcept>

#include "testing/mutants/witness.h"

namespace plait::mutants {
namespace {

constexpr const char* kUsage =
    "Usage: mutants list SEED COUNT        prints each mutant's name, family, effect and words\n"
    "       mutants witness WRAPPER NAME   exits with 0 if a program shows that mutant's fault";

int Main(const std::vector<std::string>& arguments) {
  if (arguments.size() == 3 && arguments[0] == "list") {
    for (const Mutant& mutant : DrawMutants(std::stoull(arguments[1]), std::stoi(arguments[2]))) {
      std::printf("%s %s %s %s\n", mutant.Name().c_str(), kFamilies[mutant.effect->family],
                  mutant.effect->name, mutant.Description().c_str());
    }
    return 0;
  }
  if (arguments.size() != 3 || arguments[0] != "witness") throw std::runtime_error(kUsage);
  const std::optional<Mutant> mutant = FindMutant(arguments[2]);
  if (!mutant) throw std::runtime_error("there is no mutant " + arguments[2]);
  // Checks the wrapper with no fault first, or one that cannot load would count as a fault.
  if (WitnessDiffers(*mutant, arguments[1], Fault::kOff, 1)) {
    throw std::runtime_error("the wrapper differs from shm even without a fault");
  }
  return WitnessDiffers(*mutant, arguments[1], Fault::kOn) ? 0 : 1;
}

}  // namespace
}  // namespace plait::mutants

int main(int argc, char** argv) {
  try {
    return plait::mutants::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
