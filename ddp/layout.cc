#include "ddp/layout.h"

#include <algorithm>

namespace plait::ddp {
namespace {

uint64_t PaddedBytes(const Bucket& bucket) {
  constexpr uint64_t kAlignment = 256;
  return (bucket.count * plait_type_size(bucket.type) + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

std::vector<Bucket> Layout::Plan(std::span<const Parameter> parameters,
                                 std::span<const size_t> order, const Rules& rules) {
  std::vector<Bucket> buckets;
  for (const size_t number : order) {
    const Parameter& parameter = parameters[number];
    Bucket bucket{.type = parameter.type};
    const auto fits = [&](const Bucket& each) {
      return each.type == parameter.type &&
             parameters[each.parameters[0]].complex == parameter.complex;
    };
    const auto latest = std::find_if(buckets.rbegin(), buckets.rend(), fits);
    const bool is_first =
        latest != buckets.rend() && std::none_of(latest + 1, buckets.rend(), fits);
    if (latest != buckets.rend() && latest->count * plait_type_size(bucket.type) <
                                        (is_first ? rules.first_bytes : rules.bytes)) {
      // Moved to the end, since this bucket now fills up after all the others.
      bucket = std::move(*latest);
      buckets.erase(std::next(latest).base());
    }
    bucket.parameters.push_back(number);
    bucket.count += parameter.count;
    buckets.push_back(std::move(bucket));
  }
  for (size_t i = 0; i < buckets.size(); ++i) {
    // Gradients of odd sizes go last, so that the others start on cache lines.
    std::ranges::stable_partition(buckets[i].parameters, [&](size_t number) {
      return rules.keeps_order || BytesOf(parameters[number]) % 64 == 0;
    });
    buckets[i].index = i;
    buckets[i].is_last = i + 1 == buckets.size();
  }
  return buckets;
}

Layout Layout::Make(std::span<const Parameter> parameters, std::vector<Bucket> plan,
                    const Memory& memory) {
  uint64_t bytes = 0;
  for (const Bucket& bucket : plan) bytes += PaddedBytes(bucket);
  const std::shared_ptr<void> whole = memory.Allocate(bytes);
  Layout layout{std::move(plan), std::vector<Slot>(parameters.size())};
  auto* start = static_cast<std::byte*>(whole.get());
  for (Bucket& bucket : layout.buckets) {
    layout.AssignSlots(bucket, parameters, {whole, start});
    start += PaddedBytes(bucket);
  }
  return layout;
}

void Layout::AssignSlots(Bucket& bucket, std::span<const Parameter> parameters,
                         std::shared_ptr<void> data) {
  bucket.data = std::move(data);
  auto* next = static_cast<std::byte*>(bucket.data.get());
  for (const size_t number : bucket.parameters) {
    slots[number] = {{bucket.data, next}, bucket.index};
    next += BytesOf(parameters[number]);
  }
}

void Layout::Relocate(size_t bucket, std::span<const Parameter> parameters, const Memory& memory,
                      void* stream) {
  const uint64_t bytes = PaddedBytes(buckets[bucket]);
  std::shared_ptr<void> fresh = memory.Allocate(bytes);
  memory.Copy(fresh.get(), buckets[bucket].data.get(), bytes, stream);
  memory.Synchronize(stream);
  AssignSlots(buckets[bucket], parameters, std::move(fresh));
  has_holes = true;
}

}  // namespace plait::ddp
