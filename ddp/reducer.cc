#include <algorithm>

#include "ddp/state.h"

namespace plait::ddp {
namespace {

// On the host, a bucket is best reduced while it is in cache. On a device, each call costs more.
constexpr uint64_t kHostBucketBytes = 4 << 20;
constexpr uint64_t kDeviceBucketBytes = 25 << 20;

uint64_t BucketBytes(const Options& options) {
  if (options.bucket_bytes != 0) return options.bucket_bytes;
  return options.provider != nullptr ? kDeviceBucketBytes : kHostBucketBytes;
}

Layout::Rules PyTorchRules(const Options& options) {
  if (options.bucket_bytes != 0) return {options.bucket_bytes, options.bucket_bytes, true};
  return {uint64_t{1} << 20, uint64_t{25} << 20, true};
}

[[noreturn]] void Refuse(const Parameter& parameter, const char* why) {
  throw Error(PLAIT_ERROR_INVALID, "the gradient of \"" + parameter.name + "\" " + why);
}

uint64_t HashOfSizes(std::span<const std::span<std::byte>> tensors) {
  uint64_t hash = tensors.size();
  for (const std::span<std::byte> tensor : tensors) {
    hash = hash * 0x9e3779b97f4a7c15 + tensor.size();
  }
  return hash;
}

}  // namespace

Reducer::State::State(const Group& group, std::vector<Parameter> described, Options options)
    : parameters(std::move(described)),
      own_rules{BucketBytes(options), BucketBytes(options), false},
      pytorch_rules(PyTorchRules(options)),
      before_move(options.before_move),
      memory(options),
      comm(group, memory, options),
      reports(parameters.size()),
      gathered(parameters.size()),
      gradients(parameters.size()) {
  const bool blocks = options.provider == nullptr || !options.before_following;
  identity = Verify(comm, parameters, own_rules.bytes, blocks);
  // Until the first step shows the real order, assume that gradients come in reverse.
  std::vector<size_t> order;
  for (size_t i = parameters.size(); i-- > 0;) {
    if (!parameters[i].frozen && parameters[i].row == 0) order.push_back(i);
  }
  AbortOnError([&] {
    if (!blocks) comm.StopBlocking(std::move(options.before_following));
    SetLayout(Layout::Make(parameters, Layout::Plan(parameters, order, own_rules), memory));
  });
}

const Parameter& Reducer::State::Find(size_t parameter) const {
  if (parameter < parameters.size()) return parameters[parameter];
  throw Error(PLAIT_ERROR_INVALID, "there is no parameter " + std::to_string(parameter) +
                                       " among " + std::to_string(parameters.size()));
}

void Reducer::State::RequireBetweenSteps(const char* call) const {
  if (num_ready == 0 && !(outcome && outcome->turn == Turn::kFinish)) return;
  throw Error(PLAIT_ERROR_INVALID,
              std::string(call) + " was called within a step; finish or abandon that first");
}

Reducer::Reducer(const Group& group, std::vector<Parameter> parameters, Options options)
    : state_(std::make_unique<State>(group, std::move(parameters), std::move(options))) {}
Reducer::Reducer(Reducer&&) noexcept = default;
Reducer& Reducer::operator=(Reducer&&) noexcept = default;
Reducer::~Reducer() = default;

void Reducer::Broadcast(std::span<const std::span<std::byte>> tensors, void* stream) {
  State& state = *state_;
  state.RequireBetweenSteps("Broadcast");
  state.AbortOnError([&] {
    const uint64_t sizes = HashOfSizes(tensors);
    // After kEnd there is another handshake, so that the sizes are compared then too.
    const std::optional<Handshake::Outcome> told = state.outcome;
    const bool ends_join = told && told->turn == Turn::kEnd;
    if (ends_join) {
      state.comm.AwaitAllOnHost();
      state.Reset();
    }
    if (!state.has_posted_handshake) state.PostHandshake(Turn::kBroadcast, stream, sizes);
    const Handshake::Outcome outcome = state.AwaitHandshake();
    if (outcome.sizes != sizes) {
      throw Error(PLAIT_ERROR_MISMATCH,
                  "the tensors to broadcast differ in number or size between rank " +
                      std::to_string(outcome.root) + " and rank " +
                      std::to_string(state.comm.rank()));
    }
    state.comm.Follow(stream);
    state.broadcast.Run(state.comm, tensors, ends_join ? told->root : outcome.root, stream);
    state.Reset();
  });
}

const std::shared_ptr<void>& Reducer::gradient(size_t parameter) const {
  state_->Find(parameter);
  return state_->layout.slots[parameter].data;
}

void Reducer::Relocate(size_t parameter, void* stream) {
  const Parameter& described = state_->Find(parameter);
  const std::optional<size_t> bucket = state_->layout.slots[parameter].bucket;
  if (!bucket) Refuse(described, "is in no bucket, since it is frozen or sparse");
  if (state_->gradients[parameter].position != 0) Refuse(described, "was ready, and must stay");
  if (state_->num_ready != 0) state_->memory.WaitStream(stream, state_->last_stream);
  state_->layout.Relocate(*bucket, state_->parameters, state_->memory, stream);
}

void Reducer::Ready(size_t parameter, void* stream) {
  const Parameter& described = state_->Find(parameter);
  if (state_->has_joined) Refuse(described, "came after Join, and before its last Broadcast");
  if (described.row != 0) Refuse(described, "is sparse; give its rows");
  if (!gradient(parameter)) Refuse(described, "has no place, since it is frozen; use Amend");
  if (state_->gradients[parameter].position != 0) Refuse(described, "was ready already; use Amend");
  state_->AbortOnError([&] { state_->Ready(parameter, stream); });
}

void Reducer::Carry(size_t parameter, void* stream) {
  Ready(parameter, stream);
  state_->gradients[parameter].is_carried = true;
}

void Reducer::Ready(size_t parameter, const Rows& rows, void* stream) {
  const Parameter& described = state_->Find(parameter);
  if (state_->has_joined) Refuse(described, "came after Join, and before its last Broadcast");
  if (described.row == 0) Refuse(described, "is dense, but was given as rows");
  if (state_->gradients[parameter].position != 0) Refuse(described, "was ready already");
  state_->gradients[parameter].rows = rows;
  state_->AbortOnError([&] { state_->Ready(parameter, stream); });
}

void Reducer::Amend(size_t parameter, std::function<void()> add) {
  const Parameter& described = state_->Find(parameter);
  if (described.row != 0 || !IsFloat(described.type)) Refuse(described, "must be dense floats");
  if (state_->gradients[parameter].amendment) Refuse(described, "was amended already");
  state_->gradients[parameter].amendment = std::move(add);
}

void Reducer::ContinueLastStep() {
  state_->RequireBetweenSteps("ContinueLastStep");
  state_->continues = true;
}

void Reducer::Finish(void* stream) {
  if (state_->outcome && state_->outcome->turn != Turn::kFinish) {
    throw Error(PLAIT_ERROR_INVALID, "Finish was called, but Join asked for Broadcast");
  }
  state_->AbortOnError([&] { state_->Finish(stream); });
}

void Reducer::Abandon(const std::string& reason) {
  if (state_->has_posted_handshake) state_->comm.Abort(reason);
  state_->Reset();
}

Turn Reducer::Join() {
  State& state = *state_;
  state.RequireBetweenSteps("Join");
  if (state.outcome) {
    throw Error(PLAIT_ERROR_INVALID, "Join was called, but had asked for Broadcast");
  }
  return state.AbortOnError([&] {
    state.PostHandshake(Turn::kEnd, state.memory.own_stream());
    return state.AwaitHandshake().turn;
  });
}

void Reducer::Vouch(uint64_t checksum) { state_->checksum = checksum; }

uint64_t Reducer::steps() const { return state_->steps; }
int32_t Reducer::divisor() const { return state_->divisor; }
int32_t Reducer::active() const { return state_->active; }
Timings Reducer::timings() const { return state_->timings; }
std::span<const Bucket> Reducer::buckets() const { return state_->layout.buckets; }

bool Reducer::used(size_t parameter) const {
  state_->Find(parameter);
  return state_->reports[parameter].used != 0;
}

Rows Reducer::rows(size_t parameter) const {
  return used(parameter) ? state_->gathered[parameter].rows() : Rows{};
}

void Reducer::set_hook(std::shared_ptr<Hook> hook) {
  state_->RequireBetweenSteps("set_hook");
  state_->hook = std::move(hook);
}

void Reducer::set_uneven(Uneven uneven) {
  state_->RequireBetweenSteps("set_uneven");
  state_->uneven = uneven;
}

void Reducer::set_root(Root root) {
  state_->RequireBetweenSteps("set_root");
  state_->root = root;
}

}  // namespace plait::ddp
