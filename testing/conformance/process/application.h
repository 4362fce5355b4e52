// A backend that "restores" a default, and not what it found, passes in a process that has only
// defaults. So some ranks first change theirs, as an application may.
#pragma once

namespace plait::conformance {

// Changes the settings of the process and the calling thread, for the given bits of Aspect. None of
// the changes keeps a backend from working, and one that the system refuses is left out.
void AdoptUnusualSettings(int aspects);

}  // namespace plait::conformance
