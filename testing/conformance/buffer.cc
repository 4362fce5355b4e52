#include "testing/conformance/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "plait/plait.hpp"

namespace plait::conformance {
namespace {

constexpr uint64_t kGuardBytes = 256;
constexpr std::byte kGuard{0xc3};
constexpr std::byte kFiller{0x5a};

// The whole buffer in order, as stretches that do not overlap. Those of filler have no pattern.
Contents Flatten(const Contents& contents, uint64_t count) {
  std::vector<uint64_t> edges{0, count};
  for (const Stretch& each : contents) {
    edges.insert(edges.end(), {each.offset, each.offset + each.count});
  }
  std::ranges::sort(edges);
  Contents flat;
  for (size_t i = 1; i < edges.size() && edges[i] <= count; ++i) {
    const uint64_t begin = edges[i - 1];
    if (begin == edges[i]) continue;
    Stretch& part = flat.emplace_back(Stretch{begin, edges[i] - begin});
    for (const Stretch& each : contents) {
      if (begin - each.offset >= each.count) continue;
      part.pattern = each.pattern;
      part.first = each.first + begin - each.offset;
    }
  }
  return flat;
}

// The offset of the first byte that is not `value`, or `bytes`.
uint64_t FindOther(const std::byte* start, uint64_t bytes, std::byte value) {
  if (bytes == 0 || (*start == value && std::memcmp(start, start + 1, bytes - 1) == 0))
    return bytes;
  return std::find_if(start, start + bytes, [&](std::byte each) { return each != value; }) - start;
}

}  // namespace

void Pattern::Add(const Expectation& element) {
  elements_.push_back(element);
  const auto* bytes = reinterpret_cast<const std::byte*>(&element.bits);
  bytes_.insert(bytes_.end(), bytes, bytes + BytesOf(type_));
}

void Pattern::Repeat() {
  const size_t bytes = bytes_.size();
  bytes_.resize(2 * bytes);
  std::copy_n(bytes_.data(), bytes, bytes_.data() + bytes);
}

Buffer::Buffer(plait_type type, uint64_t count, const Contents& contents, bool shared, int skew,
               Guard guard)
    : type_(type), count_(count), before_(kGuardBytes), after_(kGuardBytes) {
  const uint64_t bytes = count * BytesOf(type);
  const uint64_t padded = bytes + 2 * kGuardBytes + 128;
  if (guard != Guard::kNone && accelerator == nullptr && count != 0) {
    pages_ = std::make_shared<GuardedPages>(bytes + skew, shared);
    const uint64_t slack = pages_->span().size() - bytes;
    before_ = guard == Guard::kBefore ? skew : slack - skew;
    after_ = slack - before_;
    host_start_ = pages_->span().data() + before_;
  } else {
    storage_ = shared && accelerator == nullptr
                   ? std::shared_ptr<std::byte[]>(Allocate<std::byte>(padded))
                   : std::make_shared_for_overwrite<std::byte[]>(padded);
    const uint64_t to_line = -reinterpret_cast<uintptr_t>(storage_.get()) % 64;
    host_start_ = storage_.get() + to_line + kGuardBytes + skew;
  }
  start_ = host_start_;
  std::fill_n(host_start_ - before_, before_, kGuard);
  std::fill_n(OnHost(count), after_, kGuard);
  for (const Stretch& stretch : Flatten(contents, count)) Paint(stretch);
  if (accelerator == nullptr) return;
  device_storage_ = accelerator->Allocate(padded);
  start_ = device_storage_.get() + kGuardBytes + skew;
  Store();
}

void Buffer::Fetch() const {
  if (!device_storage_) return;
  accelerator->CopyNow(host_start_ - before_, start_ - before_, before_ + span().size() + after_);
}

void Buffer::Store() const {
  if (!device_storage_) return;
  accelerator->CopyNow(start_ - before_, host_start_ - before_, before_ + span().size() + after_);
}

std::string Buffer::Read() const {
  Fetch();
  return {reinterpret_cast<const char*>(host_start_), span().size()};
}

void Buffer::Write(const void* bytes) const {
  std::copy_n(static_cast<const std::byte*>(bytes), span().size(), host_start_);
  Store();
}

void Buffer::Fill(std::byte value) const {
  if (pages_) pages_->Protect(PROT_READ | PROT_WRITE);
  std::memset(host_start_, static_cast<int>(value), span().size());
  Store();
}

bool Buffer::IsAll(std::byte value) const {
  Fetch();
  return FindOther(host_start_, span().size(), value) == span().size();
}

bool Buffer::MakeReadOnly() const {
  if (pages_) pages_->Protect(PROT_READ);
  return pages_ != nullptr;
}

void Buffer::Paint(const Stretch& stretch) const {
  const uint64_t size = BytesOf(type_);
  std::byte* const start = OnHost(stretch.offset);
  if (!stretch.pattern) {
    std::memset(start, static_cast<int>(kFiller), stretch.count * size);
    return;
  }
  const std::byte* const period = stretch.pattern->From(stretch.first);
  for (uint64_t done = 0; done < stretch.count; done += Pattern::kPeriod) {
    std::memcpy(start + done * size, period,
                std::min(Pattern::kPeriod, stretch.count - done) * size);
  }
}

::testing::AssertionResult Buffer::Check(const Stretch& stretch) const {
  const uint64_t size = BytesOf(type_);
  const auto bits_at = [&](const std::byte* start, uint64_t index) {
    Bits bits = 0;
    std::memcpy(&bits, start + index * size, size);
    return bits;
  };
  if (!stretch.pattern) {
    const uint64_t at = FindOther(OnHost(stretch.offset), stretch.count * size, kFiller) / size;
    if (at == stretch.count) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure()
           << "element " << stretch.offset + at << " should not have been written, but is "
           << Show(type_, bits_at(host_start_, stretch.offset + at));
  }
  // Several results may be right, and a backend mostly repeats its choice. So each period is first
  // compared with the one before, which has been accepted.
  const std::byte* accepted = stretch.pattern->From(stretch.first);
  for (uint64_t done = 0; done < stretch.count; done += Pattern::kPeriod) {
    const std::byte* const period = OnHost(stretch.offset + done);
    const uint64_t count = std::min(Pattern::kPeriod, stretch.count - done);
    if (std::memcmp(period, accepted, count * size) == 0) continue;
    for (uint64_t i = 0; i < count; ++i) {
      const Bits actual = bits_at(period, i);
      const Expectation& expected = (*stretch.pattern)[stretch.first + i];
      if (actual == bits_at(accepted, i) || expected.Accepts(type_, actual)) continue;
      return ::testing::AssertionFailure()
             << "element " << stretch.offset + done + i << " of " << count_ << " is "
             << Show(type_, actual) << " but should be " << Show(type_, expected.bits);
    }
    accepted = period;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult Buffer::GuardsIntact() const {
  Fetch();
  if (FindOther(host_start_ - before_, before_, kGuard) != before_) {
    return ::testing::AssertionFailure() << "written before its start";
  }
  if (FindOther(OnHost(count_), after_, kGuard) != after_) {
    return ::testing::AssertionFailure() << "written past its end";
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult Buffer::Holds(const Contents& contents) const {
  if (auto result = GuardsIntact(); !result) return result;
  for (const Stretch& stretch : Flatten(contents, count_)) {
    if (auto result = Check(stretch); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace plait::conformance
