// Simulated stream capture and graphs, by the rules that cuda.h gives under "stream capture".
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "testing/devices/cuda_controls.h"
#include "testing/devices/cuda_graphs.h"

using namespace plait::simulated;

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
struct CUgraphNode_st {
  std::function<void(Stream*)> issue;
  std::vector<CUgraphNode> dependencies;
};

struct CUgraph_st {
  struct Contents {
    std::deque<CUgraphNode_st> nodes;
    std::vector<std::shared_ptr<void>> objects;
  };

  std::shared_ptr<Contents> contents = std::make_shared<Contents>();
};

struct CUgraphExec_st : CUgraph_st {};
// NOLINTEND(readability-identifier-naming)

namespace {

struct Capture {
  uint64_t id;
  CUstream origin;
  bool is_global;
  CUgraph graph = new CUgraph_st;
  bool invalidated = false;
  bool ended = false;
};

// Where a stream is in its capture, or where it was when an event was recorded.
struct Position {
  std::shared_ptr<Capture> capture;
  std::vector<CUgraphNode> last_nodes{};
};

struct Captures {
  std::recursive_mutex mutex;
  std::map<CUstream, Position> streams;
  std::map<CUevent, Position> events;
  uint64_t begun = 0;
};

Captures& All() {
  static auto* const captures = new Captures;
  return *captures;
}

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <typename Key>
Position* Find(std::map<Key, Position>& positions, Key key) {
  const auto found = positions.find(key);
  return found != positions.end() ? &found->second : nullptr;
}

CUresult Invalidate(const Position& position, CUresult error) {
  position.capture->invalidated = true;
  return error;
}

CUgraphNode AddNode(CUgraph graph, std::function<void(Stream*)> issue, const CUgraphNode* after,
                    size_t count) {
  return &graph->contents->nodes.emplace_back(
      CUgraphNode_st{std::move(issue), {after, after + count}});
}

void AddAncestors(const std::vector<CUgraphNode>& nodes, std::set<CUgraphNode>& found) {
  for (CUgraphNode node : nodes) {
    if (found.insert(node).second) AddAncestors(node->dependencies, found);
  }
}

// Each node runs on a stream of its own, so that only the graph's edges order them.
Event* IssueNode(CUgraphNode node, Event* start, std::map<CUgraphNode, Event*>& ends) {
  if (const auto issued = ends.find(node); issued != ends.end()) return issued->second;
  Stream* const stream = CreateStream();
  StreamWait(stream, start);
  for (CUgraphNode earlier : node->dependencies)
    StreamWait(stream, IssueNode(earlier, start, ends));
  node->issue(stream);
  Event* const end = ends[node] = CreateEvent();
  Record(end, stream);
  DestroyStream(stream);
  return end;
}

}  // namespace

namespace plait::simulated {

bool InvalidatesCapture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  const std::lock_guard lock(All().mutex);
  bool any = false;
  for (const auto& [stream, position] : All().streams) {
    if (position.capture->is_global) any = position.capture->invalidated = true;
  }
  return any;
}

CUresult Enqueue(CUstream stream, const std::function<void(Stream*)>& issue) {
  std::unique_lock lock(All().mutex);
  Position* const position = Find(All().streams, stream);
  if (position == nullptr) {
    lock.unlock();
    issue(Of(stream));
    return CUDA_SUCCESS;
  }
  if (position->capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  std::vector<CUgraphNode>& last = position->last_nodes;
  last = {AddNode(position->capture->graph, issue, last.data(), last.size())};
  return CUDA_SUCCESS;
}

uint64_t CaptureId(CUstream stream) {
  const std::lock_guard lock(All().mutex);
  const Position* const position = Find(All().streams, stream);
  return position != nullptr ? position->capture->id : 0;
}

void KeepWithGraph(CUstream stream, std::shared_ptr<void> object) {
  const std::lock_guard lock(All().mutex);
  All().streams.at(stream).capture->graph->contents->objects.push_back(std::move(object));
}

CUresult RecordEvent(CUevent event, CUstream stream) {
  const std::lock_guard lock(All().mutex);
  if (const Position* const position = Find(All().streams, stream)) {
    All().events.insert_or_assign(event, *position);
  } else {
    All().events.erase(event);
    Record(Of(event), Of(stream));
  }
  return CUDA_SUCCESS;
}

// Waiting for a captured event takes the stream into that capture.
CUresult WaitForEvent(CUstream stream, CUevent event) {
  const std::lock_guard lock(All().mutex);
  Position* const own = Find(All().streams, stream);
  const Position* const recorded = Find(All().events, event);
  if (recorded == nullptr) {
    if (own != nullptr) return Invalidate(*own, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    StreamWait(Of(stream), Of(event));
  } else if (recorded->capture->ended) {
    return CUDA_ERROR_INVALID_VALUE;
  } else if (own == nullptr) {
    All().streams.emplace(stream, *recorded);
  } else if (own->capture != recorded->capture) {
    return Invalidate(*own, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  } else {
    for (CUgraphNode node : recorded->last_nodes) {
      if (std::ranges::count(own->last_nodes, node) == 0) own->last_nodes.push_back(node);
    }
  }
  return CUDA_SUCCESS;
}

CUresult QueryEvent(CUevent event) {
  const std::lock_guard lock(All().mutex);
  if (const Position* const recorded = Find(All().events, event)) {
    return Invalidate(*recorded, CUDA_ERROR_CAPTURED_EVENT);
  }
  return Passed(Of(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

void ForgetEvent(CUevent event) {
  const std::lock_guard lock(All().mutex);
  All().events.erase(event);
}

}  // namespace plait::simulated

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const std::lock_guard lock(All().mutex);
  if (stream == nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const Position start{std::make_shared<Capture>(
      Capture{++All().begun, stream, mode == CU_STREAM_CAPTURE_MODE_GLOBAL})};
  return All().streams.emplace(stream, start).second ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const std::lock_guard lock(All().mutex);
  const Position* const own = Find(All().streams, stream);
  if (own == nullptr || own->capture->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  const std::shared_ptr<Capture> capture = own->capture;
  std::set<CUgraphNode> joined;
  AddAncestors(own->last_nodes, joined);
  CUresult result = capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  std::erase_if(All().streams, [&](const auto& each) {
    if (each.second.capture != capture) return false;
    for (CUgraphNode node : each.second.last_nodes) {
      if (!joined.contains(node) && result == CUDA_SUCCESS) {
        result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
      }
    }
    return true;
  });
  capture->ended = true;
  if (result != CUDA_SUCCESS) delete std::exchange(capture->graph, nullptr);
  *graph = capture->graph;
  return result;
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS* set,
                              CUcontext /*context*/) {
  if (set->elementSize != 4 || set->width * set->height != 1) RuleBroken("a memset is of one word");
  const std::lock_guard lock(All().mutex);
  auto* const word = std::bit_cast<uint32_t*>(set->dst);
  const auto kernel = [word, value = set->value] { std::atomic_ref(*word).store(value); };
  *node = AddNode(graph, [kernel](Stream* stream) { Launch(stream, kernel); }, after, count);
  return CUDA_SUCCESS;
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                   size_t count, CUevent event) {
  const std::lock_guard lock(All().mutex);
  *node = AddNode(graph, [event](Stream* stream) { Record(Of(event), stream); }, after, count);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* exec, CUgraph graph,
                                     unsigned long long /*flags*/) {
  *exec = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  Event* const start = CreateEvent();
  Record(start, Of(stream));
  std::map<CUgraphNode, Event*> ends;
  for (CUgraphNode_st& node : exec->contents->nodes) {
    StreamWait(Of(stream), IssueNode(&node, start, ends));
  }
  // A graph that is destroyed lasts until its replays are over.
  Launch(Of(stream), [contents = exec->contents] {});
  DestroyEvent(start);
  for (const auto& [node, end] : ends) DestroyEvent(end);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
  delete exec;
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// CUDA 12.0's forms of these two, whose names a later header gives to others.
#pragma GCC visibility push(default)
extern "C" CUresult GetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** last_nodes,
                                   size_t* count) __asm__("cuStreamGetCaptureInfo_v2");
extern "C" CUresult AddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                    size_t count) __asm__("cuGraphAddDependencies");
#pragma GCC visibility pop

CUresult GetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                        CUgraph* graph, const CUgraphNode** last_nodes, size_t* count) {
  const std::lock_guard lock(All().mutex);
  const Position* const position = Find(All().streams, stream);
  *status = position == nullptr              ? CU_STREAM_CAPTURE_STATUS_NONE
            : position->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
  *id = position->capture->id;
  *graph = position->capture->graph;
  *last_nodes = position->last_nodes.data();
  *count = position->last_nodes.size();
  return CUDA_SUCCESS;
}

CUresult AddDependencies(CUgraph /*graph*/, const CUgraphNode* from, const CUgraphNode* to,
                         size_t count) {
  const std::lock_guard lock(All().mutex);
  for (size_t i = 0; i < count; ++i) {
    if (std::ranges::count(to[i]->dependencies, from[i]) != 0) return CUDA_ERROR_INVALID_VALUE;
    to[i]->dependencies.push_back(from[i]);
  }
  return CUDA_SUCCESS;
}
