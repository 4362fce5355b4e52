#include "testing/mutants/observer.h"

#include <fcntl.h>
#include <unistd.h>

#include <bitset>
#include <cerrno>

namespace plait::mutants {
namespace {

constexpr int kEnoughFirings = 256;

// Ignores errors: a lost line can only make the suite's power look lower.
void Append(const std::string& path, const std::string& line) {
  const int saved_errno = errno;
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (file >= 0) {
    [[maybe_unused]] const ssize_t written = write(file, line.data(), line.size());
    close(file);
  }
  errno = saved_errno;
}

}  // namespace

Observer::Observer(std::vector<Mutant> mutants, std::string log, std::string test)
    : mutants_(std::move(mutants)),
      log_(std::move(log)),
      test_(std::move(test)),
      firings_(mutants_.size()) {
  for (size_t position = 0; !log_.empty() && position < mutants_.size(); ++position) {
    (mutants_[position].effect->infects != nullptr ? by_data_ : always_).push_back(position);
  }
}

void Observer::OnOpen(int ranks) {
  int none = 0;
  first_ranks_.compare_exchange_strong(none, ranks);
}

void Observer::Check(const Job& job, const std::vector<size_t>& positions) {
  std::string fired;
  std::bitset<64> harmless;  // By effect, so that a result is scanned once for each.
  for (const size_t position : positions) {
    const Mutant& mutant = mutants_[position];
    if (firings_[position].load(std::memory_order_relaxed) >= kEnoughFirings ||
        !mutant.Fires(job.call)) {
      continue;
    }
    if (mutant.effect->infects != nullptr) {
      const size_t effect = mutant.effect - Effects().data();
      if (!harmless.test(effect) && !mutant.effect->infects(job)) harmless.set(effect);
      if (harmless.test(effect)) continue;
    }
    const int firings = ++firings_[position];
    if (firings == 1 || firings == 16 || firings == kEnoughFirings) {
      fired += ' ';
      fired += std::to_string(position);
    }
  }
  if (!fired.empty()) Append(log_, test_ + ' ' + std::to_string(first_ranks_) + fired + '\n');
}

}  // namespace plait::mutants
