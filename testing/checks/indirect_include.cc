// This header belongs to a dependency of a dependency.
#include "tools/support/child.h"
