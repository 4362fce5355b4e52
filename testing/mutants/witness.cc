#include "testing/mutants/witness.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cfloat>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <utility>

#include "plait/plait.hpp"

namespace plait::mutants {
namespace {

namespace fs = std::filesystem;

// Whole pages between two that cannot be touched. They last until the rank exits.
class Region {
 public:
  Region(const Buffer& buffer, uint64_t bytes) {
    const uint64_t page = sysconf(_SC_PAGESIZE);
    const uint64_t end = buffer.page_offset + bytes;
    const uint64_t size = (end + page - 1) / page * page;
    void* memory = nullptr;
    if (buffer.shared) {
      Check(plait_alloc(size + 2 * page, &memory));
    } else {
      memory = std::aligned_alloc(page, size + 2 * page);
    }
    pages_ = {static_cast<std::byte*>(memory) + page, size};
    mprotect(memory, page, PROT_NONE);
    mprotect(pages_.data() + size, page, PROT_NONE);
    std::ranges::fill(pages_, std::byte{0x5a});
    data_ = pages_.subspan(end % kPageBytes == 0 ? size - bytes : buffer.page_offset, bytes);
  }

  Bytes data() const { return data_; }
  Bytes pages() const { return pages_; }
  void Protect(int access) const { mprotect(pages_.data(), pages_.size(), access); }

 private:
  Bytes pages_;
  Bytes data_;
};

// The sets of data take turns: ordinary values, subnormals, NaN and infinity.
uint64_t DrawElement(const Call& call, int rank, int data_set, Random& random) {
  if (call.type == PLAIT_BOOL) return random.Below(2);
  if (!call.floating()) return random.Next();
  const int fraction_bits = kTypes[call.type].fraction_bits;
  const uint64_t fraction = (uint64_t{1} << fraction_bits) - 1;
  const uint64_t exponent = UINT64_MAX >> (65 - 8 * call.element_bytes()) & ~fraction;
  const uint64_t one = exponent >> 1 & ~fraction;
  if (data_set % 4 == 0) return one | (random.Next() & fraction);
  if (call.reduction == PLAIT_PRODUCT && rank != 0) return one;
  const std::array specials{uint64_t{8}, exponent | (fraction + 1) >> 1, exponent};
  return specials[data_set % 4 - 1];
}

// One rank of the witness.
class Program {
 public:
  Program(const Call& call, Group group, int data_set)
      : call_(call),
        group_(std::move(group)),
        data_set_(data_set),
        random_(data_set * 8 + rank()) {}

  uint64_t Run() {
    Age();
    call_.point_to_point() ? RunPointToPoint() : RunCollective();
    group_.Barrier();
    for (const Region& region : regions_) See(region.pages());
    SeeProcess();
    return digest_;
  }

 private:
  int rank() const { return group_.rank(); }
  int partner() const { return (call_.rank + 1) % call_.ranks; }
  bool takes_part() const { return rank() == call_.rank || rank() == partner(); }
  bool sends() const { return (rank() == call_.rank) == (call_.kind == PLAIT_SEND); }

  void See(uint64_t value) { digest_ = Random(digest_ ^ value).Next(); }
  void See(Bytes bytes) {
    See(std::hash<std::string_view>()({reinterpret_cast<char*>(bytes.data()), bytes.size()}));
  }

  void SeeProcess() {
    volatile float smallest = FLT_MIN;
    See(static_cast<uint64_t>(smallest / 2 == 0));
    See(std::fegetround());
    struct sigaction action{};
    sigaction(SIGPIPE, nullptr, &action);
    See(reinterpret_cast<uintptr_t>(action.sa_handler));
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    See(sigismember(&blocked, SIGPIPE));
    for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      if (fs::read_symlink(entry, closed) == "/dev/null") See(1);
    }
  }

  Op PointToPoint(void* data, uint64_t count, uint32_t tag) const {
    return Op(sends() ? PLAIT_SEND : PLAIT_RECV)
        .Buffers(sends() ? data : nullptr, sends() ? nullptr : data, count, call_.type)
        .Peer(rank() == call_.rank ? partner() : call_.rank)
        .Tag(tag);
  }

  Op Collective(const Call& call, void* input, void* output) {
    Op op(call.kind);
    if (call.kind == PLAIT_BARRIER) return op;
    counts_.assign(call.ranks, call.count);
    offsets_.clear();
    for (int block = 0; block < call.ranks; ++block) offsets_.push_back(block * Stride(call));
    op.Buffers(input, output, call.kind == PLAIT_ALLTOALLV ? 0 : call.count, call.type);
    op.Reduction(call.reduction).Peer(call.root);
    if (call.traits().input == Shape::kCounted) op.InputBlocks(counts_.data(), offsets_.data());
    if (call.traits().output == Shape::kCounted) op.OutputBlocks(counts_.data(), offsets_.data());
    static constexpr double kScale = 0.5;
    if (call.scaled) op.scale = &kScale;
    return op;
  }

  // Makes the calls that must come first. The core makes two of its own before a "V" form.
  void Age() {
    const uint64_t queued = call_.queued ? 1 : 0;
    for (uint64_t made = call_.counted() ? 2 : queued; made + 1 < call_.number; ++made) {
      group_.Barrier();
    }
    Call small = call_;
    small.count = 1;
    for (uint64_t made = queued; made + 1 < call_.number_of_kind; ++made) {
      if (!call_.point_to_point()) {
        group_.Run(Collective(small, &spare_[8], &spare_[spare_.size() / 2]));
      } else if (takes_part()) {
        group_.Run(PointToPoint(&spare_[8], 1, 0));
      }
    }
  }

  void Fill(Bytes data) {
    for (uint64_t at = 0; at < data.size(); at += call_.element_bytes()) {
      const uint64_t element = DrawElement(call_, rank(), data_set_, random_);
      std::memcpy(&data[at], &element, call_.element_bytes());
    }
  }

  Bytes Allocate(const Buffer& buffer, Shape shape) {
    return regions_.emplace_back(buffer, ExtentBytes(call_, shape)).data();
  }

  Bytes AllocateInput(const Buffer& buffer, Shape shape) {
    const Bytes input = Allocate(buffer, shape);
    Fill(input);
    regions_.back().Protect(PROT_READ);
    return input;
  }

  // As a program may, once its call is complete.
  void ReuseBuffers() {
    for (const Region& region : regions_) {
      See(region.pages());
      region.Protect(PROT_READ | PROT_WRITE);
      for (std::byte& byte : region.data()) byte = ~byte;
    }
  }

  void RunCollective() {
    const KindTraits& kind = call_.traits();
    std::byte* input = nullptr;
    std::byte* output = nullptr;
    if (call_.in_place) {
      const bool in_output = kind.output != Shape::kOne;
      const Bytes whole =
          in_output ? Allocate(call_.output, kind.output) : Allocate(call_.input, kind.input);
      Fill(whole);
      input = output = whole.data();
      if (kind.input != kind.output) {
        (in_output ? input : output) += rank() * Stride(call_) * call_.element_bytes();
      }
    } else if (call_.kind != PLAIT_BARRIER) {
      input = AllocateInput(call_.input, kind.input).data();
      output = Allocate(call_.output, kind.output).data();
    }
    group_.Run(Collective(call_, input, output));
    ReuseBuffers();
  }

  // The witness's rank posts first, so that what it posts stays pending.
  void RunPointToPoint() {
    if (!takes_part()) return group_.Barrier();
    if (rank() == partner()) group_.Barrier();
    std::vector<Request> others;
    // A short send would complete at once.
    const uint64_t count = call_.kind == PLAIT_SEND ? spare_.size() / 2 : 0;
    while (others.size() + 1 < call_.pending) {
      others.push_back(group_.Post(PointToPoint(&spare_[8], count, 1)));
    }
    std::vector<Request> requests;
    for (int left = call_.queued ? 2 : 1; left > 0; --left) {
      const Bytes data =
          sends() ? AllocateInput(call_.input, Shape::kOne) : Allocate(call_.output, Shape::kOne);
      requests.push_back(group_.Post(PointToPoint(data.data(), call_.count, 0)));
    }
    const bool sent = call_.kind == PLAIT_SEND && sends() && requests.back().Test();
    if (sent) ReuseBuffers();
    if (rank() == call_.rank) group_.Barrier();
    for (Request& request : requests) {
      const plait_result result = request.Wait();
      if (sends()) continue;
      See(result.bytes);
      See(result.source);
    }
    if (!sent) ReuseBuffers();
    for (Request& request : others) request.Wait();
  }

  const Call call_;
  std::vector<uint64_t> spare_ = std::vector<uint64_t>(65536);  // For the other calls.
  const Group group_;
  const int data_set_;
  Random random_;
  std::vector<Region> regions_;
  std::vector<uint64_t> counts_;
  std::vector<uint64_t> offsets_;
  uint64_t digest_ = 0;
};

struct Trial {
  Call call;
  int data_set;
  std::string backend;
  std::string mutant{};
  unsigned seconds = 600;
};

uint64_t RunRank(const Trial& trial, const std::string& rendezvous, int rank) {
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  alarm(trial.seconds);
  setenv("MUTANT", trial.mutant.c_str(), 1);
  Group group = Group::Create(
      {.backend = trial.backend, .rendezvous = rendezvous, .rank = rank, .size = trial.call.ranks});
  std::vector<int32_t> all;
  while (std::ssize(all) < group.size()) all.push_back(static_cast<int32_t>(all.size()));
  std::vector<Group> earlier;
  while (earlier.size() + 1 < trial.call.group) {
    Group next = group.Subgroup(all);
    earlier.push_back(std::exchange(group, std::move(next)));
  }
  return Program(trial.call, std::move(group), trial.data_set).Run();
}

// A digest of what the ranks saw; nothing if one failed.
std::optional<uint64_t> RunTrial(const Trial& trial) {
  std::string directory = fs::temp_directory_path() / "plait-witness-XXXXXX";
  std::array<int, 2> digests{};
  if (mkdtemp(directory.data()) == nullptr || pipe(digests.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start a witness");
  }
  std::vector<pid_t> children;
  for (int rank = 0; rank < trial.call.ranks; ++rank) {
    children.push_back(fork());
    if (children.back() < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (children.back() != 0) continue;
    try {
      const uint64_t digest = Random(RunRank(trial, "file://" + directory + "/store", rank)).Next();
      _exit(write(digests[1], &digest, sizeof(digest)) < 0 ? 1 : 0);
    } catch (const std::exception& error) {
      if (trial.mutant.empty()) std::fprintf(stderr, "%s\n", error.what());
      _exit(1);
    }
  }
  close(digests[1]);
  uint64_t sum = 0;
  int finished = 0;
  for (uint64_t digest = 0; read(digests[0], &digest, sizeof(digest)) > 0; ++finished)
    sum += digest;
  close(digests[0]);
  for (const pid_t child : children) waitpid(child, nullptr, 0);
  fs::remove_all(directory);
  return finished == trial.call.ranks ? std::optional(sum) : std::nullopt;
}

}  // namespace

bool WitnessDiffers(const Mutant& mutant, const std::string& wrapper, Fault fault, int tries) {
  for (int data_set = 0; data_set < tries; ++data_set) {
    Trial trial{SimplestWitness(mutant), data_set, "shm"};
    const auto start = std::chrono::steady_clock::now();
    const std::optional<uint64_t> expected = RunTrial(trial);
    if (!expected) throw std::runtime_error("the witness of " + mutant.Name() + " fails on shm");
    trial.backend = wrapper;
    if (fault == Fault::kOn) trial.mutant = mutant.Name();
    // A mutant that hangs never finishes, so a short timeout is enough.
    if (fault == Fault::kOn && std::string_view(mutant.effect->name) == "hang") {
      const auto took = std::chrono::steady_clock::now() - start;
      trial.seconds = std::chrono::ceil<std::chrono::seconds>(4 * took).count();
    }
    if (RunTrial(trial) != expected) return true;
  }
  return false;
}

}  // namespace plait::mutants
