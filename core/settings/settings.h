// Every duration and threshold of the core that is not an option, each with its reason.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace plait::core {

using namespace std::chrono_literals;

// ---- Requests and progress

// ---- Failure policy

// ---- Algorithms and devices

// ---- Membership

// ---- Rendezvous, stores and connections

}  // namespace plait::core
