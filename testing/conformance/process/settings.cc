// The process's settings are compared after each step of a backend's life.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>

#include "testing/conformance/cases/support.h"
#include "testing/conformance/process/application.h"
#include "testing/conformance/process/facts.h"
#include "testing/conformance/process/life_cycle.h"
#include "testing/conformance/process/usage.h"

namespace plait::conformance {
namespace {

// Fails the test at the first change. The life cycle goes on, since the other ranks need this one.
class Watch {
 public:
  explicit Watch(int aspects) : aspects_(aspects) {
    if ((aspects & kDescriptors) != 0) {
      ReplaceStandardStreams();
      descriptors_.push_back(MakeFile());
      OpenDescriptors();
    }
    main_ = Observe(aspects_, descriptors_);
    inherited_ = ObserveInherited(aspects_);
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { Stop(); }

  void After(StepThread thread, const std::string& step) {
    if (stopped_) return;
    if (thread == StepThread::kCallback) {
      Compare(inherited_, ObserveInherited(aspects_), step + ", as a callback saw it");
    } else if (thread == StepThread::kSecond) {
      const Facts now = Observe(aspects_, descriptors_);
      if (!second_) second_ = now;
      NoteHighestDescriptor();
      Compare(*second_, now, step + ", on a second thread");
    } else {
      Compare(main_, Observe(aspects_, descriptors_), step);
      if ((aspects_ & kDescriptors) != 0 && OpenDescriptors()) {
        main_ = Observe(aspects_, descriptors_);
      }
    }
  }

 private:
  static int MakeFile() { return memfd_create("application", MFD_CLOEXEC); }

  // Redirects the standard streams to files, whose offsets show any read or write.
  void ReplaceStandardStreams() {
    std::fflush(stdout);
    true_output_ = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) {
      const int file = MakeFile();
      dup2(file, stream);
      close(file);
    }
    dprintf(STDIN_FILENO, "input");
    lseek(STDIN_FILENO, 0, SEEK_SET);
    descriptors_ = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
  }

  void NoteHighestDescriptor() {
    for (const int descriptor : ListDescriptors()) {
      if (std::ranges::count(at_first_, descriptor) == 0) highest_ = std::max(highest_, descriptor);
    }
  }

  // Takes the numbers that the backend has closed, as an application's next files would, so that a
  // second close or a late write meets one of them. Returns whether there were any.
  bool OpenDescriptors() {
    constexpr size_t kMost = 64;
    const size_t had = descriptors_.size();
    NoteHighestDescriptor();
    while (descriptors_.size() < kMost) {
      const int file = MakeFile();
      if (file < 0 || file > highest_) {
        close(file);
        break;
      }
      descriptors_.push_back(file);
    }
    return descriptors_.size() != had;
  }

  void Compare(const Facts& before, const Facts& after, const std::string& step) {
    const std::string changes = Changes(before, after);
    if (changes.empty()) return;
    Stop();
    ADD_FAILURE() << "during " << step << ":" << changes;
  }

  void Stop() {
    if (std::exchange(stopped_, true) || true_output_ < 0) return;
    std::fflush(stdout);
    dup2(true_output_, STDOUT_FILENO);
  }

  int aspects_;
  bool stopped_ = false;
  int true_output_ = -1;
  // A shell may have passed on a descriptor with a high number, which must not count as highest.
  const std::vector<int> at_first_ = ListDescriptors();
  int highest_ = 0;
  std::vector<int> descriptors_;
  Facts main_;
  std::optional<Facts> second_;
  Facts inherited_;
};

std::unique_ptr<Watch> watch;

// Across the two group sizes, each rank runs once with default settings and once with unusual ones.
template <int kAspects>
void StartWatching(int rank, int size) {
  // Creating a group is allowed to raise this limit, so the test raises it first.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  if ((rank + size) % 2 == 1) AdoptUnusualSettings(kAspects);
  watch = std::make_unique<Watch>(kAspects);
}

void WatchLifeCycle(Rank& rank, size_t types = 1) {
  const std::unique_ptr<Watch> own = std::move(watch);
  RunLifeCycle(rank, DrawLifeCycleCalls(rank, types),
               [&](StepThread thread, const std::string& step) { own->After(thread, step); });
}

CONFORMANCE_TEST(GRP_10, SignalsAreLeftAlone, .most_ranks = 2,
                 .before_loading = StartWatching<kSignals>) {
  WatchLifeCycle(rank);
}

CONFORMANCE_TEST(PRC_1, FloatControlIsLeftAlone, .most_ranks = 2,
                 .before_loading = StartWatching<kFloatControl>) {
  WatchLifeCycle(rank);
}

CONFORMANCE_TEST(PRC_2, KernelSettingsAreLeftAlone, .most_ranks = 2,
                 .before_loading = StartWatching<kKernelSettings>) {
  WatchLifeCycle(rank);
}

CONFORMANCE_TEST(PRC_3, LibrarySettingsAreLeftAlone, .most_ranks = 2,
                 .before_loading = StartWatching<kLibrarySettings>) {
  WatchLifeCycle(rank);
}

CONFORMANCE_TEST(PRC_4, DescriptorsAreLeftAlone, .most_ranks = 2,
                 .before_loading = StartWatching<kDescriptors>) {
  WatchLifeCycle(rank);
}

CONFORMANCE_TEST(PRC_5, NoCallChangesTheProcess, .fewest_ranks = 2, .most_ranks = 2,
                 .before_loading = StartWatching<kEveryAspect>) {
  const bool every_type = rank.level() == Level::kFull || rank.level() == Level::kQuick;
  WatchLifeCycle(rank, every_type ? AllTypes().size() : 1);
}

}  // namespace
}  // namespace plait::conformance
