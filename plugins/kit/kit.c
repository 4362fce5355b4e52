/* The whole kit. Compile this file into your plugin, as C99 or later. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* NOLINT: before any header. */
#endif

#include "collective.c"
#include "connect.c"
#include "failure.c"
#include "group.c"
#include "input.c"
#include "matcher.c"
#include "output.c"
#include "sockets.c"
#include "table.c"
